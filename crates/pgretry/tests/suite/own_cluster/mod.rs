//! Tests that crash, stop or watch a server. With `PGRETRY_TEST_URL`, pass `--skip own_cluster`.

mod crashes;
mod server;
mod standby;
