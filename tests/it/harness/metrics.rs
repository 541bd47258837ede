//! One scrape of `/metrics`, parsed.

pub struct Metrics(pub Vec<Sample>);

#[derive(Debug)]
pub struct Sample {
    pub name: String,
    /// Each is `key=value`, without the quotes.
    pub labels: Vec<String>,
    pub value: f64,
}

impl Metrics {
    pub(super) fn parse(text: &str) -> Self {
        let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
        Self(lines.map(|line| Sample::parse(line).expect(line)).collect())
    }

    /// The samples of `name` that have all of `labels`, each given as `key=value`.
    pub fn select(&self, name: &str, labels: &[&str]) -> impl Iterator<Item = &Sample> {
        self.0.iter().filter(move |sample| {
            let has = |wanted: &&str| sample.labels.iter().any(|label| label == wanted);
            sample.name == name && labels.iter().all(has)
        })
    }

    /// The sum of those samples. A series that is absent counts as zero.
    pub fn count(&self, name: &str, labels: &[&str]) -> usize {
        self.select(name, labels).map(|sample| sample.value as usize).sum()
    }
}

impl Sample {
    fn parse(line: &str) -> Option<Self> {
        let (series, value) = line.rsplit_once(' ')?;
        let (name, labels) = series.split_once('{').unwrap_or((series, "}"));
        let labels = labels.strip_suffix('}')?.split_terminator("\",");
        Some(Self {
            name: name.to_owned(),
            labels: labels.map(|label| label.replace('"', "")).collect(),
            value: value.parse().ok()?,
        })
    }
}
