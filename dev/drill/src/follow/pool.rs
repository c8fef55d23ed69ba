//! A few connections, each of which is opened again when it has closed.

use std::sync::Arc;

use tokio::sync::Mutex;
use tokio_postgres::{Client, Error, NoTls, Row};

pub struct Pool {
    url: String,
    clients: Vec<Mutex<Option<Arc<Client>>>>,
}

impl Pool {
    pub fn new(url: &str, size: usize) -> Self {
        Self { url: url.to_owned(), clients: (0..size).map(|_| Mutex::default()).collect() }
    }

    pub async fn rows(&self, query: &str) -> Result<Vec<Row>, Error> {
        let mut slot = self.clients[fastrand::usize(..self.clients.len())].lock().await;
        let client = match slot.clone().filter(|client| !client.is_closed()) {
            Some(client) => client,
            None => {
                let (client, connection) = tokio_postgres::connect(&self.url, NoTls).await?;
                tokio::spawn(connection);
                Arc::clone(slot.insert(Arc::new(client)))
            }
        };
        drop(slot);
        client.query_typed(query, &[]).await
    }

    /// The first column of each row.
    pub async fn numbers(&self, query: &str) -> Result<Vec<i64>, Error> {
        self.rows(query).await?.iter().map(|row| row.try_get(0)).collect()
    }
}
