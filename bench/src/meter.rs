//! What processes use, as Linux accounts for it.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use perf_event::events::Tracepoint;
use perf_event::{Builder, Counter};
use procfs::process::{Process, Task};

const SYSTEM_CALL_EVENT: &str = "/sys/kernel/tracing/events/raw_syscalls/sys_enter/id";

#[derive(Clone, Copy)]
pub enum Subject {
    /// This process, without the servers that it started.
    Myself,
    /// A process and its descendants.
    Family(i32),
}

impl Subject {
    fn process(self) -> Result<Process> {
        Ok(match self {
            Self::Myself => Process::myself()?,
            Self::Family(pid) => Process::new(pid)?,
        })
    }

    /// One that ends while it is read is left out.
    fn threads(self) -> Result<Vec<Task>> {
        let threads: Vec<_> = self.process()?.tasks()?.flatten().collect();
        let children = match self {
            Self::Myself => Vec::new(),
            Self::Family(_) => threads.iter().flat_map(Task::children).flatten().collect(),
        };
        let theirs = children.into_iter().flat_map(|pid| Self::Family(pid as i32).threads());
        Ok(threads.into_iter().chain(theirs.flatten()).collect())
    }

    /// In user space and in the kernel, so far.
    pub fn cpu_by_thread(self) -> Result<Vec<Duration>> {
        let threads = self.threads()?;
        let times = threads.iter().flat_map(Task::schedstat);
        Ok(times.map(|time| Duration::from_nanos(time.sum_exec_runtime)).collect())
    }

    /// As `cpu_by_thread`, in microseconds, with the time of children that have ended.
    pub fn cpu(self) -> Result<f64> {
        let Self::Family(_) = self else {
            let time = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
            return Ok(Duration::try_from(time)?.as_secs_f64() * 1e6);
        };
        let ended_ticks = || anyhow::Ok(self.process()?.stat().map(|it| it.cutime + it.cstime)?);
        loop {
            let ticks = ended_ticks()?;
            let alive: Duration = self.cpu_by_thread()?.iter().sum();
            // A child that ended between the two readings is in neither.
            if ticks == ended_ticks()? {
                let ended = ticks as f64 / procfs::ticks_per_second() as f64;
                return Ok((ended + alive.as_secs_f64()) * 1e6);
            }
        }
    }

    /// Of the first process, in millions of bytes.
    pub fn memory(self) -> Result<Memory> {
        let status = self.process()?.status()?;
        let read = |kib: Option<u64>| kib.map(|kib| kib as f64 * 1024e-6).context("it has ended");
        Ok(Memory { resident: read(status.vmrss)?, peak: read(status.vmhwm)? })
    }

    /// Starts to count. That slows each call a little, so nothing should be timed meanwhile.
    pub fn system_calls(self) -> Option<SystemCalls> {
        let event = fs::read_to_string(SYSTEM_CALL_EVENT).ok()?.trim().parse().ok()?;
        let mut builder = Builder::new(Tracepoint::with_id(event));
        builder.include_kernel().enabled(true);
        let threads = self.threads().ok()?;
        let counters: Vec<_> =
            threads.iter().flat_map(|thread| builder.observe_pid(thread.tid).build()).collect();
        (!counters.is_empty()).then_some(SystemCalls(counters))
    }
}

pub struct Memory {
    pub resident: f64,
    pub peak: f64,
}

pub struct SystemCalls(Vec<Counter>);

impl SystemCalls {
    pub fn so_far(&mut self) -> Result<f64> {
        Ok(self.0.iter_mut().map(Counter::read).sum::<std::io::Result<u64>>()? as f64)
    }
}

/// A count of system calls as a cell, which is a dash where the kernel would not count them.
pub fn system_calls_cell(count: Option<f64>) -> String {
    count.map_or("-".to_owned(), |count| format!("{count:.1}"))
}

/// The child of this process that runs `program`.
pub fn child_named(program: &str) -> Result<Subject> {
    let threads = Subject::Myself.threads()?;
    let mut children = threads.iter().flat_map(Task::children).flatten().map(|pid| pid as i32);
    let runs_it = |pid: &i32| {
        Process::new(*pid).and_then(|child| child.stat()).is_ok_and(|stat| stat.comm == program)
    };
    children.find(runs_it).map(Subject::Family).with_context(|| format!("{program} does not run"))
}
