//! What pgretry reports, read from real spans, events and a Prometheus scrape.

mod alerts;
mod breaker;
mod capture;
mod counts;
mod rig;
mod secrets;
mod spans;
mod unfamiliar;
mod unknown;
