//! What a PostgreSQL driver calls, so that `reads = auto` can see its statements and the cache its transactions.
//! `cacheable-sqlx` is such a driver. Applications need nothing from here.
//!
//! A driver makes one [`Database`] for each pool, and one [`Session`] each time it lends a connection. For every statement,
//! `BEGIN` and `COMMIT` included, it then does this:
//!
//! ```
//! use cacheable_runtime::driver::{Link, Session};
//!
//! async fn run<L: Link>(session: &mut Session, link: &mut L, text: &str, arguments: &mut L::Arguments) {
//!     let running = session.before(link, text, Some(arguments)).await;
//!     let has_succeeded = true; // Send the statement here, and read its answer.
//!     let evictions = session.after(link, running, has_succeeded).await;
//!     // Give the connection back first, if it was lent for this statement alone.
//!     evictions.wait().await;
//! }
//! ```
//!
//! The driver polls all of that, and the wait for a connection, through [`expected`] or [`poll_expected`].

mod analyses;
mod analyst;
mod commit;
mod database;
mod derive;
mod probe;
mod rows;
mod session;
mod statement;

pub use self::commit::Evictions;
pub use self::database::Database;
pub use self::session::{Running, Session};
pub use crate::base::wakes::{expected, poll_expected};
use crate::state::Context;
use crate::state::derivation::Obstacle;
pub use crate::state::transaction::Transactional;

/// Any error of a driver.
pub type LinkError = Box<dyn std::error::Error + Send + Sync>;

/// One connection of the driver. What the cache sends through it must not be shown to the [`Session`].
pub trait Link: Send {
    /// The bound parameters of one statement.
    type Arguments: Send;

    /// Runs one statement, and gives each value as text. With no parameters, it must use the simple protocol. Each parameter
    /// is the id of its type, and its value in the binary format.
    fn rows(
        &mut self,
        statement: &str,
        parameters: &[(u32, &[u8])],
    ) -> impl Future<Output = Result<Vec<Vec<Option<String>>>, LinkError>> + Send;

    /// What the arguments hold, or `None` if the driver cannot tell.
    fn read(arguments: &mut Self::Arguments) -> Option<Parameters>;

    /// The id of each argument's type. It is asked once for each statement and signature.
    fn type_ids(&mut self, arguments: &mut Self::Arguments)
    -> impl Future<Output = Result<Vec<u32>, LinkError>> + Send;
}

/// A statement's arguments, as the server gets them.
#[derive(Debug, Default)]
pub struct Parameters {
    /// Each in the binary format. `None` for a null.
    pub values: Vec<Option<Vec<u8>>>,
    /// Any text that is different if one of the types is.
    pub signature: String,
}

/// Call it when no connection could be had. The body may turn that error into a value, which must not be stored.
pub fn note_failure() {
    if let Some(derivation) = Context::reader().and_then(|body| body.open_derivation()) {
        derivation.obstruct(Obstacle::Passing);
    }
}

/// Call it when the application takes one of the driver's connections bare. A body that does so is not cached.
pub fn note_bare_use() {
    if crate::base::wakes::is_watched()
        && let Some(wakes) = Context::reader().and_then(|body| body.open_derivation()?.wakes.clone())
    {
        wakes.note_strayed();
    }
}
