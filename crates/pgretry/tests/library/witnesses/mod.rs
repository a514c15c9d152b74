//! Commits in doubt, and how each witness settles them.

mod choosing;
mod commit_in_doubt;
mod crashes;
mod durability;
mod resolution;
mod standby;
mod standby_waits;
mod tickets;
mod unreplicated_commits;
