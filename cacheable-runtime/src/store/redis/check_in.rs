//! Checking in with each primary's register.

use std::sync::atomic::Ordering;

use tokio::sync::Notify;

use super::Redis;
use super::script::script;
use crate::key::Key;
use crate::redis_client::{Node, Priority, parse};
use crate::store::check_in::{CheckIn, CheckInPurpose, Primary, Receipt, Trust};
use crate::store::types::StoreResult;

impl Redis {
    pub fn primaries(&self) -> Vec<Primary> {
        let describe = |node: &Node| Primary {
            place: if self.is_cluster() { node.hash_tag.lock().clone() } else { "0".to_owned() },
            connection: node.is_up().then(|| node.generation()),
            is_trusted: node.is_trusted(),
        };
        self.topology.primaries().iter().map(|node| describe(node)).collect()
    }

    pub fn primaries_changed(&self) -> &Notify {
        &self.topology.network.primaries_changed
    }

    pub fn is_kept_by(&self, key: &Key, primary: &Primary) -> bool {
        self.topology.with_owner(self.slot(key), |node| Some(node.generation()) == primary.connection) != Some(false)
    }

    pub async fn check_in(&self, Primary { place, .. }: &Primary, check_in: CheckIn) -> StoreResult<Receipt> {
        let CheckIn { era, expected, position, purpose } = check_in;
        let call = script!("clock", "check_in").call(&[self.names.own("register", place, "")]);
        let call = call.arg(&self.origin).arg(era.as_deref().unwrap_or("*")).arg(expected).arg(position);
        let call = call.arg(self.void_until.load(Ordering::SeqCst)).arg(match purpose {
            CheckInPurpose::Stay => "stay",
            CheckInPurpose::ReportLoss => "loss",
            CheckInPurpose::Leave => "leave",
        });
        let answer = self.topology.send(place.as_bytes(), call.into(), Priority::Urgent).await?;
        let (era, server, is_in_step, position, awaited, is_void, void_until, now): (_, _, _, i64, u64, _, _, _) =
            parse(answer.into_value())?;
        self.void_until.fetch_max(void_until, Ordering::SeqCst);
        let position = position.try_into().ok();
        Ok(Receipt { era, server, is_in_step, position, awaits_others: awaited > 0, is_void, void_until, now })
    }

    pub fn set_trust(&self, primary: &Primary, trust: Trust) {
        for node in self.topology.primaries().iter().filter(|node| Some(node.generation()) == primary.connection) {
            match (trust, primary.connection) {
                (Trust::Trusted, Some(connection)) => node.trust(connection),
                _ => node.doubt(&self.topology.network),
            }
        }
    }
}
