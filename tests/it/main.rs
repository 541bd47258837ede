//! Black-box tests: the real binary among real servers, each test in its own network namespace.
//! Run them with `tests/run`, which provides the programs and the privileges.

#![forbid(unsafe_code)]

mod harness;

mod admin;
mod balancing;
mod commands;
mod config;
mod credentials;
mod default_pools;
mod dns;
mod listeners;
mod nodes;
mod programs;
mod tcp;
mod transparency;
mod udp;
