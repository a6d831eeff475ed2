//! Finds a job's words in the site's tables of names.

use super::{Job, NamedSpec, Site, Spec};
use crate::sys::quoted;

/// One `name = SPEC` line of `[partitions]`, `[qos]`, `[accounts]` or `[users]`.
struct TableLine<'a> {
    table: &'static str,
    name: &'a str,
    words: &'a NamedSpec,
}

impl TableLine<'_> {
    fn mistake(self) -> Option<String> {
        let why = self.words.0.as_ref().err()?;
        Some(format!(
            "[{}] {} is ignored: {why}",
            self.table,
            quoted(self.name)
        ))
    }

    fn applies_to(&self, job: &Job) -> bool {
        // Slurm keeps the names of accounts and QOS in lower case, however they were typed.
        let is_like = |name: &str| name.eq_ignore_ascii_case(self.name);
        match self.table {
            "partitions" => job.partition.as_deref() == Some(self.name),
            "qos" => job.qos.as_deref().is_some_and(is_like),
            "accounts" => job.account.as_deref().is_some_and(is_like),
            _ => job.user.as_deref() == Some(self.name),
        }
    }
}

impl Site {
    /// The words of the job's partition, QOS, account and user, in that order.
    pub fn words_for(&self, job: &Job) -> Spec {
        let lines = self.lines().filter(|line| line.applies_to(job));
        let specs = lines.filter_map(|line| line.words.spec());
        specs.fold(Spec::default(), |all, spec| all.then(spec))
    }

    /// The words of every name.
    pub fn named_specs(&self) -> impl Iterator<Item = &Spec> {
        self.lines().filter_map(|line| line.words.spec())
    }

    /// A message for each name whose words are ignored.
    pub fn mistakes(&self) -> Vec<String> {
        self.lines().filter_map(TableLine::mistake).collect()
    }

    /// The messages of [`Site::mistakes`] that concern this job.
    pub fn mistakes_for(&self, job: &Job) -> Vec<String> {
        let lines = self.lines().filter(|line| line.applies_to(job));
        lines.filter_map(TableLine::mistake).collect()
    }

    fn lines(&self) -> impl Iterator<Item = TableLine<'_>> {
        let tables = [
            ("partitions", &self.partitions),
            ("qos", &self.qos),
            ("accounts", &self.accounts),
            ("users", &self.users),
        ];
        tables.into_iter().flat_map(|(table, names)| {
            names
                .iter()
                .map(move |(name, words)| TableLine { table, name, words })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(user: &str) -> Job {
        Job {
            partition: Some("gpu".into()),
            qos: Some("high".into()),
            account: Some("physics".into()),
            user: Some(user.into()),
            ..Job::default()
        }
    }

    #[test]
    fn the_tables_apply_in_their_order_however_the_file_was_saved() {
        let clean = "[users]\n\"a.b\" = 'off'\nbob = 'strict'\n[accounts]\nPhysics = 'near'\n\
            [qos]\nhigh = 'report'\n[partitions]\ngpu = 'auto'\n";
        let from_windows = format!("\u{feff}{}", clean.replace('\n', " \r\n").trim_end());
        for text in [clean, &from_windows] {
            let words = Site::parse(text).unwrap().words_for(&job("a.b"));
            assert_eq!(words.to_string(), "auto,report,near,off");
        }
    }

    #[test]
    fn a_mistake_spoils_only_its_own_name() {
        for wrong in [
            "bob = 'strct'",
            "bob = false",
            "bob = ['off']",
            "bob.smith = 'off'",
        ] {
            let text = format!("[qos]\nhigh = 'near'\n[users]\n{wrong}\nalice = 'off'\n");
            let site = Site::parse(&text).unwrap();
            let words = |user| site.words_for(&job(user)).to_string();
            assert_eq!([words("alice"), words("bob")], ["near,off", "near"]);
            assert!(site.mistakes_for(&job("alice")).is_empty());
            assert_eq!(site.mistakes_for(&job("bob")), site.mistakes());
            assert!(site.mistakes()[0].starts_with("[users] \"bob\" is ignored: "));
        }
    }
}
