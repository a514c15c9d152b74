//! YugabyteDB, CockroachDB and PGD, against the lab's stand-ins.

mod camo;
mod cockroach;
mod detection;
mod pgd;
mod quorum;
mod scopes;
mod write_leader;
mod yugabyte;
