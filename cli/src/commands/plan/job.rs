//! The options that say whose job it is, and so which of the site's words apply.

use gpu_affinity_core::config::{Job, Settings, Site, Spec, USER_DEFAULT, user_default};
use gpu_affinity_core::sys::host;

use crate::input::process::{ARGUMENTS, own_env};
use crate::outcome::print_stderr;

#[derive(Debug, clap::Args)]
pub struct JobArgs {
    /// The partition, whose words in the site's TOML then apply
    #[arg(short = 'p', long, value_name = "NAME")]
    partition: Option<String>,

    /// The QOS, whose words in the site's TOML then apply
    #[arg(short = 'q', long, value_name = "NAME")]
    qos: Option<String>,

    /// The account, whose words in the site's TOML then apply
    #[arg(short = 'A', long, value_name = "NAME")]
    account: Option<String>,

    /// The user, whose words in the site's TOML then apply [default: you]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,

    /// The job's id, for a site with sample= [default: one that is in the sample]
    #[arg(long, value_name = "ID")]
    jobid: Option<u32>,
}

impl JobArgs {
    /// The settings that the plugin would find. Words that it would ignore are named on stderr.
    pub fn settings(&self, site: &Site, typed: Option<&Spec>) -> Settings {
        let user_default = user_default(&own_env()).unwrap_or_else(|error| {
            print_stderr(&format!("{USER_DEFAULT} is ignored: {error}"));
            Spec::default()
        });
        let job = Job {
            id: self.jobid,
            partition: self.partition.clone(),
            qos: self.qos.clone(),
            account: self.account.clone(),
            user: self
                .user
                .clone()
                .or_else(|| host::user_name(uzers::get_current_uid())),
            user_default,
        };
        for mistake in site.mistakes_for(&job) {
            print_stderr(&mistake);
        }
        Settings::for_job(&ARGUMENTS, site, &job, typed)
    }
}
