//! What pgretry reports, read from real spans, events and a Prometheus scrape.

mod alerts;
mod breaker;
mod counts;
mod fixture;
mod outages;
mod secrets;
mod settler;
mod spans;
mod unfamiliar;
mod unknown;
