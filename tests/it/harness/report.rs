//! What `doorman check --live` printed, parsed.

pub struct Report(pub(super) String);

impl Report {
    pub fn members(&self, pool: &str) -> Vec<&str> {
        self.names(pool, "member")
    }

    pub fn backups(&self, pool: &str) -> Vec<&str> {
        self.names(pool, "backup")
    }

    pub fn left_out(&self, pool: &str) -> Vec<&str> {
        self.names(pool, "left out")
    }

    /// What follows a node's name: its address, or why it is left out.
    #[track_caller]
    pub fn detail(&self, pool: &str, node: &str) -> &str {
        let kinds = ["member", "backup", "left out"];
        let mut entries = kinds.into_iter().flat_map(|kind| self.entries(pool, kind));
        let found = entries.find(|(name, _)| *name == node);
        found.unwrap_or_else(|| panic!("no {node} under {pool} in:\n{}", self.0)).1
    }

    fn names(&self, pool: &str, kind: &str) -> Vec<&str> {
        let mut names: Vec<_> = self.entries(pool, kind).into_iter().map(|entry| entry.0).collect();
        names.sort_unstable();
        names
    }

    fn entries(&self, pool: &str, kind: &str) -> Vec<(&str, &str)> {
        let mut lines = self.0.lines();
        let found = lines
            .any(|line| line.strip_prefix("pool ").is_some_and(|rest| first_word(rest).0 == pool));
        assert!(found, "no pool {pool} in:\n{}", self.0);
        lines
            .take_while(|line| line.starts_with(' '))
            .filter_map(|line| line.trim_start().strip_prefix(kind))
            .map(first_word)
            .collect()
    }
}

fn first_word(text: &str) -> (&str, &str) {
    let text = text.trim();
    let (word, rest) = text.split_once(' ').unwrap_or((text, ""));
    (word.trim_end_matches(':'), rest.trim_start())
}
