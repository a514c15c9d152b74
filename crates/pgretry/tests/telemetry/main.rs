//! What pgretry reports, read from real spans, events and a Prometheus scrape.

mod alerts;
mod breaker;
mod capture;
mod counts;
mod outages;
mod rig;
mod secrets;
mod settler;
mod spans;
mod unfamiliar;
mod unknown;
