//! Names of release 0.1.0 that have moved or been replaced. Each still works, under its old path.
#![forbid(unsafe_code)]
#![allow(deprecated)]

#[deprecated(note = "use slurm, numbering, worker and place")]
pub mod step;
pub mod trade;

/// Use [`crate::os::bind`], [`crate::os::memory`] and [`crate::place::Outcome::apply`].
#[deprecated(note = "use os::bind, os::memory and place::Outcome::apply")]
pub mod bind {
    use std::io;

    use crate::node::NumaId;
    use crate::os::memory::{self, KernelPolicy};
    use crate::plan::{Memory, MemoryPolicy, Placement};

    pub use crate::numbering::openable;
    pub use crate::os::bind::{cpus_of, set_cpus};

    /// This process's memory policy.
    pub fn memory() -> io::Result<Memory> {
        let read = memory::get()?;
        let policy = match read {
            KernelPolicy::None | KernelPolicy::Local => MemoryPolicy::None,
            KernelPolicy::Preferred(_) => MemoryPolicy::Preferred,
            KernelPolicy::Bind(_) => MemoryPolicy::Bind,
            KernelPolicy::Interleave(_) => MemoryPolicy::Interleave,
        };
        let nodes = read.numa_nodes().iter().map(NumaId).collect();
        Ok(Memory { policy, nodes })
    }

    /// Gives this process a placement's CPUs, if `binds_cpus`, and its memory policy. On an error
    /// the process keeps both as they were.
    pub fn apply(placement: &Placement, binds_cpus: bool) -> io::Result<()> {
        let before = cpus_of(0)?;
        let bound = if binds_cpus {
            set_cpus(0, &placement.cpus)
        } else {
            Ok(())
        };
        let applied = bound.and_then(|()| match (&placement.memory).into() {
            KernelPolicy::Interleave(_) => Ok(()),
            policy => memory::set(&policy),
        });
        applied.or_else(|error| set_cpus(0, &before).and(Err(error)))
    }
}

/// Use [`crate::slurm::cgroup`].
#[deprecated(note = "use slurm::cgroup")]
pub mod cgroup {
    pub use crate::slurm::cgroup::{StepCgroup, read_cpus};
}

/// Use [`crate::os::sys`].
#[deprecated(note = "use os::sys")]
pub mod sys {
    pub use crate::os::sys::{check, is_root};
}

pub(crate) mod config {
    use crate::config::{Arguments, Mode, PlaceMode, Policy, Settings, Spec};

    /// A step's policy.
    #[deprecated(note = "use Settings")]
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub struct Resolved {
        /// What is in force.
        pub policy: Policy,
        /// The weaker mode that the user asked for, if the site raised it.
        pub raised_from: Option<Mode>,
    }

    impl Arguments {
        /// Lays the partition's words over the site's, and the user's over both.
        #[deprecated(note = "use Settings::resolve")]
        pub fn resolve(&self, partition: Option<&Spec>, user: Option<&Spec>) -> Resolved {
            let settings = Settings::resolve(self, partition, user);
            Resolved {
                policy: settings.policy,
                raised_from: settings.raised_from().map(PlaceMode::for_planner),
            }
        }
    }

    /// Why root must not use a file with this owner and mode, if it must not.
    #[deprecated(note = "use slurm::distrust")]
    pub fn distrust(owner: u32, mode: u32) -> Option<String> {
        crate::slurm::distrust(owner, mode)
    }
}

pub(crate) mod env {
    use crate::config::{NicSettings, Policy};
    use crate::env::{Changes, Env};
    use crate::network::{Network, UcxSetup};
    use crate::node::Node;
    use crate::numbering::VisibleGpus;
    use crate::place::Setup;
    use crate::plan::Plan;

    #[doc(hidden)]
    pub use crate::numbering::{CUDA, CUDA_ORDER, HIP, ORDINAL, ROCR, ZE, ZE_HIERARCHY};
    #[doc(hidden)]
    pub use crate::place::record::{recorded, stale, stale_for_worker};

    /// All that a task's variables follow from.
    #[deprecated(note = "use place::place")]
    #[derive(Clone, Copy)]
    pub struct Context<'a> {
        /// The machine.
        pub node: &'a Node,
        /// The step's plan.
        pub plan: &'a Plan,
        /// The policy that it was made under.
        pub policy: &'a Policy,
        /// The site's templates.
        pub nic: &'a NicSettings,
        /// The GPUs that the task's variables select now.
        pub selection: &'a VisibleGpus,
        /// The task's variables now.
        pub env: &'a Env,
    }

    /// The changes for the task of this local rank.
    #[deprecated(note = "use place::Placed::variables")]
    pub fn variables(context: Context, rank: usize) -> Changes {
        let policy = Policy {
            mode: crate::config::Mode::Auto,
            ..*context.policy
        };
        let setup = Setup {
            node: context.node,
            network: &Network::default(),
            nic: context.nic,
            settings: &policy.into(),
            read_ucx: UcxSetup::unread,
        };
        setup.variables(context.plan, rank, context.selection, context.env)
    }
}

pub(crate) mod plan {
    /// A machine, indexed for planning.
    #[deprecated(note = "use NumaIndex")]
    pub type Map<'a> = crate::plan::NumaIndex<'a>;

    #[allow(unused_imports)]
    pub use super::trade::plan::*;
}

pub(crate) mod report {
    use std::fmt;

    use crate::config::Mode;
    use crate::report::{StepLog, Verdict};
    use crate::slurm::Step;

    /// Puts the product's name before each line, and a newline after it.
    #[deprecated(note = "use with_prefix")]
    pub fn signed(message: &str) -> String {
        crate::report::with_prefix(message)
    }

    /// One step's line, up to `traded=`.
    #[deprecated(note = "use StepLog")]
    #[derive(Debug, Clone, Copy)]
    pub struct LogLine<'a> {
        /// The step.
        pub step: &'a Step,
        /// The mode in force.
        pub mode: Mode,
        /// How it ended up.
        pub verdict: Verdict,
        /// Its local tasks under Slurm alone, and with the plugin, if they were counted.
        pub local: Option<(usize, usize)>,
        /// Whether it traded cores; under `report`, would have.
        pub traded: bool,
    }

    impl fmt::Display for LogLine<'_> {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            let Self {
                step,
                mode,
                verdict,
                local,
                traded,
            } = *self;
            let mode = mode.into();
            StepLog {
                step,
                mode,
                verdict,
                local,
                traded,
                user: "",
                cause: None,
            }
            .write_outcome(f)
        }
    }
}
