//! Why `strict` cannot be met.

/// Why `strict` refuses a step.
#[derive(Debug, Clone, PartialEq, Eq, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum RefusalReason {
    /// These tasks together need more local CPUs than the step holds.
    TooFewLocal {
        /// Their local ranks.
        tasks: Vec<usize>,
        /// What each needs.
        need: usize,
    },
    /// Which GPU this task has, or which CPUs are next to it, is not known.
    Unknown(usize),
    /// The user's own `--cpu-bind` map or mask puts this task on far CPUs.
    FarBinding(usize),
    /// This task is on far CPUs, and nothing confines the step, so no other CPU is known to be the step's.
    Unconfined(usize),
    /// This task is on far CPUs, and there are more tasks than CPUs.
    Overcommitted(usize),
}

impl RefusalReason {
    /// Every value of `reason=` in a refusal's log line.
    pub const WORDS: &[&str] = <Self as strum::VariantNames>::VARIANTS;
}
