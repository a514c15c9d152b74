//! Servers that are gone, slow or full: the breaker, failover and pgretry's own connections.

mod breaker;
mod connections;
mod failover;
mod foreign_servers;
mod many_callers;
mod nodes;
mod refused_logins;
mod refused_neighbours;
mod server;
mod slow_probes;
mod watch;
