//! What a cluster is set up from.

pub(super) const DEFAULTS: [(&str, &str); 9] = [
    ("listen_addresses", "127.0.0.1"),
    ("fsync", "off"),
    ("max_connections", "300"),
    ("shared_buffers", "64MB"),
    // Keeps these segments in the data folder, so that a killed server leaks none.
    ("dynamic_shared_memory_type", "mmap"),
    // The default from PostgreSQL 14 on.
    ("password_encryption", "scram-sha-256"),
    ("wal_keep_size", "256MB"),
    ("wal_retrieve_retry_interval", "100ms"),
    ("log_line_prefix", "%m [%p] %d "),
];

#[derive(Clone, Default)]
pub(super) struct Recipe {
    pub(super) settings: Vec<(String, String)>,
    pub(super) files: Vec<(String, Vec<u8>)>,
}

// The files may be private keys.
impl std::fmt::Debug for Recipe {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Recipe").field("settings", &self.settings).finish_non_exhaustive()
    }
}

/// Quotes as `postgresql.conf` and libpq's connection strings both understand.
pub(super) fn quoted(value: &str) -> String {
    format!("'{}'", value.replace('\\', r"\\").replace('\'', r"\'"))
}
