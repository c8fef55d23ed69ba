//! Following PostgreSQL's logical stream. Start at `source`.
//!
//! ```text
//! replication -> pgoutput -> changes ==batch==> the leader
//! ```

mod address;
mod catalog;
mod changes;
pub(crate) mod check;
mod connection_string;
mod control;
pub(crate) mod doctor;
mod error;
mod login;
pub(crate) mod migration;
mod pgoutput;
mod replication;
mod server;
mod settings;
mod source;
mod surroundings;
mod tls;
mod trees;
mod vendor;
mod watch;
mod wire;

pub(crate) use self::address::PasswordProvider;
pub(crate) use self::catalog::kind_of;
use self::control::Control;
pub(crate) use self::control::{CLUSTER, MESSAGE_PREFIX, RUN};
use self::replication::Replication;
use self::server::Server;
pub(crate) use self::server::may_emit;
pub(crate) use self::settings::{FollowSettings, PostgresConfig};
pub(crate) use self::source::Postgres;
pub(crate) use self::trees::TreeConnection;
use crate::base::Error;
use crate::follow::leader::{FollowError, FollowResult};

/// Fails if the server can never be followed as it is set up. One that is out of reach is tried again later.
pub(crate) async fn check_server(source: &PostgresConfig) -> Result<(), Error> {
    let check = async {
        let control = Control::connect(&source.primary).await?;
        let server = Server::of(&control, source).await?;
        server.require_fit(source, control.slot(source).await?.is_some())?;
        Replication::connect(source, &control.host).await?.close().await
    };
    match check.await {
        Err(refusal @ FollowError::Refused(_)) => Err(refusal.into()),
        _ => Ok(()),
    }
}
