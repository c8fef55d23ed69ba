//! Removing everything under the prefix.

use std::ops::RangeInclusive;
use std::sync::Arc;

use futures_util::future::{join_all, try_join_all};

use super::Redis;
use super::script::script;
use crate::redis_client::{Node, Refusal, RequestError};
use crate::store::types::{Clearing, StoreError, StoreResult};

impl Redis {
    /// Removes every entry and tag from the nodes that own these slots.
    pub async fn clear(&self, slots: &[u16]) -> Clearing {
        let primaries = self.topology.primaries();
        let results = join_all(primaries.iter().map(|node| self.clear_slots_of(node, slots))).await;
        let mut clearing = Clearing::default();
        for (node, result) in primaries.iter().zip(results) {
            match result {
                Ok(cleared) => clearing.cleared.extend(cleared),
                Err(refusal) => clearing.refused.push((self.routed_to(node, slots), refusal)),
            }
        }
        clearing
    }

    /// Gives the slots that are now clear. It fails only if trying again is of no use.
    async fn clear_slots_of(&self, node: &Arc<Node>, slots: &[u16]) -> StoreResult<Vec<u16>> {
        let generation = node.generation();
        let held = self.held_by(node, slots).await?;
        if held.is_empty() {
            return Ok(held);
        }
        // One server's cursor means nothing to another.
        if self.clear_node(node).await.is_err() || node.generation() != generation {
            return self.check_scan(node).await.map(|()| Vec::new());
        }
        // A slot that moved meanwhile may have taken keys along.
        self.held_by(node, &held).await
    }

    /// Fails only if the node is in reach and refuses `SCAN`.
    pub(super) async fn check_scan(&self, node: &Node) -> StoreResult<()> {
        match node.ask_apart(redis::cmd("SCAN").arg(0).arg("COUNT").arg(1), &self.topology.network).await {
            Err(ref error @ RequestError::Refused(Refusal { kind, ref text })) if error.is_lasting() => {
                Err(StoreError::Refused(Refusal { kind, text: format!("SCAN: {text}") }))
            }
            _ => Ok(()),
        }
    }

    fn routed_to(&self, node: &Arc<Node>, slots: &[u16]) -> Vec<u16> {
        let is_its_own = |slot: &u16| self.topology.with_owner(*slot, |owner| Arc::ptr_eq(owner, node)) == Some(true);
        slots.iter().copied().filter(is_its_own).collect()
    }

    /// Those of the slots whose keys are all on this node. A scan is never redirected, so only the node can tell.
    async fn held_by(&self, node: &Arc<Node>, slots: &[u16]) -> StoreResult<Vec<u16>> {
        if !self.is_cluster() {
            return Ok(if node.is_up() { self.routed_to(node, slots) } else { Vec::new() });
        }
        match node.ask::<String>(redis::cmd("CLUSTER").arg("NODES").take()).await {
            Err(refusal) if refusal.is_lasting() => Err(refusal.into()),
            nodes => Ok(settled(&nodes.unwrap_or_default(), slots)),
        }
    }

    async fn clear_node(&self, node: &Arc<Node>) -> StoreResult<()> {
        // Locks go in a pass of their own, or a load could store behind the cursor and free its lock ahead of it.
        // So do the tokens of use, at the end, or an entry could be built from an old one that the cursor has yet to reach.
        for pattern in ["}:lock", "", "}:used"].map(|suffix| self.names.pattern(suffix)) {
            let mut cursor = 0_u64;
            loop {
                let scan = redis::cmd("SCAN").arg(cursor).arg("MATCH").arg(&pattern).arg("COUNT").arg(500).take();
                let names: Vec<Vec<u8>>;
                (cursor, names) = node.ask(scan).await?;
                let unlink = |name: &Vec<u8>| node.ask::<()>(redis::cmd("UNLINK").arg(&name[..]).take());
                try_join_all(names.iter().map(unlink)).await?;
                if cursor == 0 {
                    break;
                }
            }
        }
        let hash_tag = node.hash_tag.lock().clone();
        let call = script!("group", "publish"; grouped).call(&[self.topology.network.probe_key(&hash_tag, "")]);
        self.call(hash_tag.as_bytes(), call.into()).await
    }
}

/// Those of the slots that the `myself` lines of `CLUSTER NODES` own and are not moving away.
fn settled(nodes: &str, slots: &[u16]) -> Vec<u16> {
    const FIELDS_BEFORE_SLOTS: usize = 8;
    let is_own = |line: &&str| line.split(' ').nth(2).is_some_and(|flags| flags.contains("myself"));
    let fields = nodes.lines().filter(is_own).flat_map(|line| line.split(' ').skip(FIELDS_BEFORE_SLOTS));
    let range = |field: &str| {
        let (first, last) = field.split_once('-').unwrap_or((field, field));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    let owned: Vec<RangeInclusive<u16>> = fields.clone().filter_map(range).collect();
    let leaving: Vec<u16> =
        fields.filter_map(|field| field.strip_prefix('[')?.split_once("->-")?.0.parse().ok()).collect();
    let is_settled = |slot: &u16| owned.iter().any(|range| range.contains(slot)) && !leaving.contains(slot);
    slots.iter().copied().filter(is_settled).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_slots_that_are_owned_and_staying_are_settled() {
        let nodes =
            "aa h:1@2 master - 0 0 1 connected 3-6\nbb h:3@4 myself,master - 0 0 2 connected 0-2 7 [1->-aa] [4-<-aa]\n";
        assert_eq!(super::settled(nodes, &[0, 1, 2, 3, 4, 7, 8]), [0, 2, 7]);
        assert_eq!(super::settled("garbage", &[0]), [0_u16; 0]);
    }
}
