//! Whether an argument is in a database's transaction.
//!
//! A type's name tells the most, since `type_name` sees through aliases and type parameters, and needs no driver as a
//! dependency. A connection is also asked, if its driver's feature is on.

use std::any::type_name;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::Serialize;

/// Of several arguments' states, the greatest is the call's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[doc(hidden)]
pub enum TransactionState {
    None,
    /// Its driver reports its end.
    Reported,
    Open,
    /// A connection that cannot be asked.
    Assumed,
}

/// A driver's connection or transaction, as an argument of an annotated function.
pub trait Transactional {
    /// Whether it is in a transaction. Forward this to its `Session`.
    fn is_in_transaction(&self) -> bool;
}

/// As in `shape`, method resolution takes the highest `RANK` whose bounds hold. Generated code calls `state_mut` where
/// it can lend the argument mutably, and `state` elsewhere.
pub struct Inspector<T: ?Sized, const RANK: u8>(PhantomData<fn(&T)>);

#[inline(always)]
#[doc(hidden)]
pub fn inspect<T: ?Sized>(_: &T) -> Inspector<T, 6> {
    Inspector(PhantomData)
}

/// Gives a rank both methods, with one body.
macro_rules! state {
    (|$value:pat_param| $state:expr, for $ty:ty) => {
        #[inline(always)]
        pub fn state(&self, $value: &$ty) -> TransactionState {
            $state
        }

        #[inline(always)]
        pub fn state_mut(&self, value: &mut $ty) -> TransactionState {
            self.state(value)
        }
    };
}

impl<T: Transactional + ?Sized> Inspector<T, 6> {
    state!(|connection| if connection.is_in_transaction() { TransactionState::Reported } else { TransactionState::None }, for T);
}

/// A row that is named `Transaction` can be serialized. A database's transaction cannot.
impl<T: Serialize + ?Sized> Inspector<T, 5> {
    state!(|_| TransactionState::None, for T);
}

impl<T> Inspector<Option<T>, 4> {
    state!(|value| if value.is_some() { by_name::<T>() } else { TransactionState::None }, for Option<T>);
}

#[cfg(feature = "sqlx")]
impl<T: sqlx::Connection> Inspector<T, 3> {
    state!(|connection| ask::<T>(|| connection.is_in_transaction()), for T);
}

/// A pooled connection, a box or a guard.
#[cfg(feature = "sqlx")]
impl<T: std::ops::Deref<Target: sqlx::Connection> + ?Sized> Inspector<T, 2> {
    state!(|holder| ask::<T>(|| sqlx::Connection::is_in_transaction(&**holder)), for T);
}

/// diesel-async answers only through a `&mut`. Its trait also covers whatever derefs to a connection.
#[cfg(feature = "diesel-async")]
impl<T: diesel_async::AsyncConnection> Inspector<T, 1> {
    #[inline(always)]
    pub fn state(&self, _: &T) -> TransactionState {
        match by_name::<T>() {
            TransactionState::Open => TransactionState::Open,
            _ => TransactionState::Assumed,
        }
    }

    #[inline(always)]
    pub fn state_mut(&self, connection: &mut T) -> TransactionState {
        use diesel_async::TransactionManager;
        // After an error, the manager no longer knows whether its transaction has ended.
        ask::<T>(|| {
            !matches!(T::TransactionManager::transaction_manager_status_mut(connection).transaction_depth(), Ok(None))
        })
    }
}

impl<T: ?Sized> Inspector<T, 0> {
    state!(|_| by_name::<T>(), for T);
}

crate::base::falls_back!(Inspector: 6 => 5, 5 => 4, 4 => 3, 3 => 2, 2 => 1, 1 => 0);

/// The name comes first, since a user's own `Tx` may have sent a `BEGIN` that its driver has not counted.
#[cfg(any(feature = "sqlx", feature = "diesel-async"))]
#[inline(always)]
fn ask<T: ?Sized>(is_in_transaction: impl FnOnce() -> bool) -> TransactionState {
    if by_name::<T>() == TransactionState::Open || is_in_transaction() {
        TransactionState::Open
    } else {
        TransactionState::None
    }
}

/// For a pool or an ordinary `self`, this is one load and one comparison.
#[inline(always)]
fn by_name<T: ?Sized>() -> TransactionState {
    VERDICTS.get(type_name::<T>)
}

static VERDICTS: Verdicts<4096> = Verdicts::new();

/// Each type's state, under the address of the function that gives its name. `TypeId` would need a `'static` type.
///
/// Equal addresses mean equal names. One type may have several addresses, and then takes several slots. A slot holds
/// an address above two bits of state, or 0, and is written once.
struct Verdicts<const SLOTS: usize>([AtomicU64; SLOTS]);

type TypeName = fn() -> &'static str;

impl<const SLOTS: usize> Verdicts<SLOTS> {
    const fn new() -> Self {
        Self([const { AtomicU64::new(0) }; SLOTS])
    }

    #[inline(always)]
    fn get(&self, name: TypeName) -> TransactionState {
        if self.slot(name, 0).load(Ordering::Relaxed) == Self::entry(name, TransactionState::None) {
            return TransactionState::None;
        }
        self.search(name)
    }

    /// Probes linearly. If the table is full, the name is read again in each call.
    #[cold]
    #[inline(never)]
    fn search(&self, name: TypeName) -> TransactionState {
        let states =
            [TransactionState::None, TransactionState::Reported, TransactionState::Open, TransactionState::Assumed];
        for slot in (0..SLOTS).map(|step| self.slot(name, step)) {
            let found = slot.load(Ordering::Relaxed);
            if found == 0 {
                let state = classify(name());
                // If another type has just taken the slot, the next call takes a later one.
                let _ = slot.compare_exchange(0, Self::entry(name, state), Ordering::Relaxed, Ordering::Relaxed);
                return state;
            }
            if let Some(state) = states.into_iter().find(|&state| found == Self::entry(name, state)) {
                return state;
            }
        }
        classify(name())
    }

    /// Functions tend to start at multiples of 16.
    #[inline(always)]
    fn slot(&self, name: TypeName, step: usize) -> &AtomicU64 {
        &self.0[(name as usize / 16 + step) % SLOTS]
    }

    #[inline(always)]
    fn entry(name: TypeName, state: TransactionState) -> u64 {
        (name as usize as u64) << 2 | state as u64
    }
}

/// Types that hold one value, besides those whose names end in `Guard`.
const WRAPPERS: &[&str] = &[
    "Option",
    "Box",
    "Arc",
    "Rc",
    "Pin",
    "Cow",
    "Mutex",
    "RwLock",
    "Cell",
    "RefCell",
    "Ref",
    "RefMut",
    "ManuallyDrop",
    "State",
    "Extension",
    "Data",
];

/// Where in the argument's type a name stands.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    /// Behind nothing but references, tuples and wrappers.
    Outermost,
    /// Inside another type, as in `Vec<_>`, where a user's `Transaction` is likely a row.
    Nested,
    /// Inside a pool's type, which names the connections that it lends.
    InPool,
}

fn classify(type_name: &str) -> TransactionState {
    let is_separator = |c: char| !(c.is_alphanumeric() || matches!(c, '_' | ':'));
    let (mut state, mut place, mut outer_places) = (TransactionState::None, Place::Outermost, Vec::new());
    let mut previous = "";
    // Each piece is a path or nothing, and then one separator.
    for piece in type_name.split_inclusive(is_separator) {
        let path = piece.trim_end_matches(is_separator);
        let name = path.rsplit("::").next().unwrap_or(path);
        state = state.max(state_of_path(path, name, place, previous == "dyn "));
        let inner = match &piece[path.len()..] {
            "<" if name.ends_with("Pool") => Some(Place::InPool),
            "<" if WRAPPERS.contains(&name) || name.ends_with("Guard") => Some(place),
            "(" if path.is_empty() => Some(place),
            "<" | "(" | "[" => Some(Place::Nested),
            ">" if previous == "-" => None,
            ">" | ")" | "]" => {
                place = outer_places.pop().unwrap_or(place);
                None
            }
            _ => None,
        };
        if let Some(inner) = inner {
            outer_places.push(place);
            place = place.max(inner);
        }
        previous = piece;
    }
    state
}

fn state_of_path(path: &str, name: &str, place: Place, is_dyn: bool) -> TransactionState {
    let ends_in = |endings: &[&str]| endings.iter().any(|ending| name.ends_with(ending));
    let home = path.split("::").next().unwrap_or(path);
    let lends_connections = home.starts_with("sqlx_") || home == "diesel_async";
    let is_driver = lends_connections || matches!(home, "sea_orm" | "tokio_postgres" | "deadpool_postgres");
    if home == "cacheable_sqlx" && ends_in(&["Transaction", "Connection"]) {
        return TransactionState::Reported;
    }
    if place == Place::InPool || (place == Place::Nested && !is_driver) {
        return TransactionState::None;
    }
    if ends_in(&["Transaction", "Txn", "Tx"]) {
        return TransactionState::Open;
    }
    // These drivers run a transaction on the connection's own type. SeaORM's `DatabaseConnection` is a pool, and
    // tokio-postgres's `Client` is borrowed by its transaction for as long as that is open.
    let is_connection = lends_connections && ends_in(&["Connection", "ConnectionWrapper"]);
    let is_either = home == "sea_orm" && name == "DatabaseExecutor";
    let is_hidden = is_dyn && ends_in(&["Executor", "Connection", "ConnectionTrait", "Conn", "GenericClient"]);
    if is_connection || is_either || is_hidden { TransactionState::Assumed } else { TransactionState::None }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use super::TransactionState::{Assumed, None, Open};
    use super::*;

    struct Transaction;
    struct TransactionRepo;
    struct Ctx;
    trait Executor {}
    trait PaymentClient {}

    #[test]
    fn a_users_types_are_judged_by_their_outermost_name() {
        type Alias<'a> = Option<&'a mut Transaction>;
        struct DbTx<T>(T);
        assert_eq!([by_name::<Alias>(), by_name::<DbTx<u8>>(), by_name::<(u8, Box<Transaction>)>()], [Open; 3]);
        assert_eq!(by_name::<Arc<Mutex<Option<Transaction>>>>(), Open);
        assert_eq!(by_name::<tokio::sync::OwnedMutexGuard<Transaction>>(), Open);
        assert_eq!(by_name::<(Vec<fn() -> u8>, Transaction)>(), Open);
        assert_eq!([by_name::<&dyn Executor>(), by_name::<Box<dyn Executor + Send>>()], [Assumed; 2]);

        assert_eq!([by_name::<TransactionRepo>(), by_name::<Ctx>(), by_name::<Arc<dyn PaymentClient>>()], [None; 3]);
        assert_eq!([by_name::<&[Transaction]>(), by_name::<Vec<Box<Transaction>>>()], [None; 2]);
        assert_eq!([by_name::<&dyn Fn(Transaction)>(), by_name::<Vec<(fn() -> u8, Transaction)>>()], [None; 2]);
        assert_eq!(by_name::<tokio::sync::mpsc::Sender<Transaction>>(), None);
        assert_eq!(by_name::<redis::aio::MultiplexedConnection>(), None);
    }

    #[test]
    fn data_and_an_empty_option_are_in_no_transaction() {
        #[derive(Serialize)]
        struct BankTransaction;
        let (full, empty) = (Some(Transaction), Option::<Transaction>::None);
        assert_eq!(inspect(&BankTransaction).state(&BankTransaction), None);
        assert_eq!((inspect(&full).state(&full), inspect(&empty).state(&empty)), (Open, None));
    }

    #[test]
    fn types_that_share_a_slot_or_find_none_keep_their_own_states() {
        let verdicts = Verdicts::<2>::new();
        let names: [TypeName; 4] =
            [type_name::<Ctx>, type_name::<Transaction>, type_name::<dyn Executor>, type_name::<TransactionRepo>];
        for _ in 0..3 {
            assert_eq!(names.map(|name| verdicts.get(name)), [None, Open, Assumed, None]);
        }
    }
}
