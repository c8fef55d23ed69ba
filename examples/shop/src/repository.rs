//! What the routes need. `catalog` and `followed` each cache it in their own way.

use std::collections::{BTreeMap, HashMap};

use crate::database::{NewProduct, Product};

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("there is no product {0}")]
    Unknown(i64),
    #[error("product {0} is out of stock")]
    OutOfStock(i64),
    #[error(transparent)]
    Database(#[from] sqlx::Error),
}

pub trait Repository: Clone + Send + Sync + 'static {
    fn find(&self, id: i64) -> impl Future<Output = sqlx::Result<Option<Product>>> + Send;
    fn find_many(&self, ids: &[i64]) -> impl Future<Output = sqlx::Result<HashMap<i64, Product>>> + Send;
    fn list(&self, category: &str, page: u32) -> impl Future<Output = sqlx::Result<Vec<Product>>> + Send;
    fn create(&self, new: &NewProduct) -> impl Future<Output = sqlx::Result<Product>> + Send;
    fn set_price(&self, id: i64, price: u32) -> impl Future<Output = sqlx::Result<Option<Product>>> + Send;
    /// Takes all of the items or none. Rows are locked in the order of their ids, so orders cannot deadlock.
    fn order(&self, items: BTreeMap<i64, u32>) -> impl Future<Output = Result<(), Refusal>> + Send;
}

/// For a product whose stock has just been lowered.
pub fn check_stock(id: i64, product: Option<Product>) -> Result<(), Refusal> {
    if product.ok_or(Refusal::Unknown(id))?.stock < 0 { Err(Refusal::OutOfStock(id)) } else { Ok(()) }
}
