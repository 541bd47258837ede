//! Just enough of an HTTP client to read the admin server.

use std::io::{Read, Write};

use super::tcp;

pub struct Response {
    pub status: u16,
    pub body: String,
}

#[track_caller]
pub fn get(address: &str, path: &str) -> Response {
    let mut stream = tcp::connect(address);
    // Version 1.0 has no chunks, and ends the body by closing.
    let request = format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n");
    stream.write_all(request.as_bytes()).unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    let (head, body) = response.split_once("\r\n\r\n").expect("not an HTTP response");
    Response { status: head.split(' ').nth(1).unwrap().parse().unwrap(), body: body.to_owned() }
}
