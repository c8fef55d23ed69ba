//! An axum server on a free loopback port, and a client that can hang up.

use std::net::SocketAddr;

use axum::Router;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

/// It serves until the test's runtime ends.
pub async fn serve(router: Router) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, router).into_future());
    address
}

/// With HTTP/1.0, the answer's body has no chunks, and ends when the connection does.
pub async fn send(server: SocketAddr, method: &str, tenant: &str) -> TcpStream {
    let mut stream = TcpStream::connect(server).await.unwrap();
    stream.write_all(format!("{method} / HTTP/1.0\r\ntenant: {tenant}\r\n\r\n").as_bytes()).await.unwrap();
    stream
}

pub async fn get(server: SocketAddr, tenant: &str) -> String {
    let mut answer = String::new();
    send(server, "GET", tenant).await.read_to_string(&mut answer).await.unwrap();
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    assert!(head.starts_with("HTTP/1.0 200"), "{head}");
    body.to_owned()
}
