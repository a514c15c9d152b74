//! Removes a test's schema from a server that outlives the tests.

use pgretry_lab::connect;

pub(super) struct Sweeper {
    pub(super) url: String,
    pub(super) schema: String,
}

impl Sweeper {
    async fn sweep(&self) -> Result<(), Box<dyn std::error::Error>> {
        let Self { url, schema } = self;
        // The test's own sessions may still hold locks, since its runtime is blocked here.
        let sql = format!(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
             WHERE application_name IN ('{schema}', '{schema}_direct');
             SET lock_timeout = '10s';
             DROP SCHEMA {schema} CASCADE"
        );
        Ok(connect(url).await?.batch_execute(&sql).await?)
    }
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        let sweep = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            if let Err(error) = runtime.unwrap().block_on(self.sweep()) {
                eprintln!("the schema {} is left behind: {error}", self.schema);
            }
        };
        std::thread::scope(|scope| drop(scope.spawn(sweep)));
    }
}
