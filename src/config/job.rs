//! What a job's settings depend on, apart from its `--gpu-affinity`.

use super::{Spec, SpecError};
use crate::sys::Env;

/// The variable that holds a user's own default words.
pub const USER_DEFAULT: &str = "GPU_AFFINITY_DEFAULT";

/// A job, as far as it is known.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Job {
    /// The job's id. A job whose id is not known counts as part of the `sample=`.
    pub id: Option<u32>,
    /// Its partition.
    pub partition: Option<String>,
    /// Its QOS.
    pub qos: Option<String>,
    /// Its account.
    pub account: Option<String>,
    /// The name of its uid.
    pub user: Option<String>,
    /// The words of [`USER_DEFAULT`], or none if one of them is wrong.
    pub user_default: Spec,
}

impl Job {
    /// Reads the job from its variables. The id and the user are not taken from variables, and are left as
    /// `None`.
    pub fn from_env(env: &Env) -> Self {
        Self {
            id: None,
            partition: env.get("SLURM_JOB_PARTITION").cloned(),
            qos: env.get("SLURM_JOB_QOS").cloned(),
            account: env.get("SLURM_JOB_ACCOUNT").cloned(),
            user: None,
            user_default: user_default(env).unwrap_or_default(),
        }
    }
}

/// The words of [`USER_DEFAULT`].
pub fn user_default(env: &Env) -> Result<Spec, SpecError> {
    env.get(USER_DEFAULT).map_or("", String::as_str).parse()
}
