use std::marker::PhantomData;
use std::path::Path;

use cacheable_runtime::{cache_evict, cache_put, cacheable};

#[derive(PartialEq, Eq, Hash)]
struct TenantId(u64);
#[derive(PartialEq, Eq, Hash)]
enum Plan { Free }
#[derive(Clone)]
struct Pool;
struct Connection;
struct Transaction<'a>(PhantomData<&'a ()>);
#[derive(Clone)]
struct BankTransaction;

#[cacheable(key = "invoice")]
async fn forgotten(tenant: TenantId, plan: &Plan, file: &Path, ids: Option<Vec<f32>>) { drop((tenant, plan, file, ids)) }

#[cacheable(key = "plan", condition = tenant != 0)]
async fn in_condition(tenant: u64) -> u64 { tenant }

#[cache_put(key = "user")]
async fn put(_transaction: &mut Transaction<'_>) {}

#[cache_evict(key = "user")]
async fn evict(_shared: &Transaction<'_>, _maybe: Option<&mut Transaction<'_>>) {}

#[cacheable(key = "unused")]
async fn unused() {}

// The rest is silent.

#[cacheable(key = "invoice:<tenant.0>", condition = !fresh, ignore(plan, fresh))]
async fn acknowledged(pool: &Pool, connection: &mut Connection, tenant: TenantId, plan: Plan, fresh: bool) {
    drop((pool, connection, tenant, plan))
}

#[cache_evict(key = "user", ignore(transaction))]
async fn deferred(transaction: Transaction<'_>, row: &BankTransaction) { drop((transaction, row)) }

fn main() {
    let _ = (forgotten, in_condition, put, evict, acknowledged, deferred);
    let _ = (TenantId(1), Plan::Free, Pool, Connection, Transaction(PhantomData), BankTransaction);
}
