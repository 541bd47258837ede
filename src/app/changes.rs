//! Logs who has joined a pool, and who has left.

use foldhash::HashSet;

use crate::discovery::Member;
use crate::plan::Role;

/// How many members a line names before it only counts them.
const NAMED: usize = 10;

/// Each list has its backups last.
pub fn log(pool: &str, before: &[Member], after: &[Member]) {
    let (mut old, mut new) = (Vec::new(), Vec::new());
    for (before, after) in by_role(before).into_iter().zip(by_role(after)) {
        // Usually all but one are the same, and in the same order.
        let head = before.iter().zip(after).take_while(|(a, b)| a == b).count();
        let (before, after) = (&before[head..], &after[head..]);
        let tail = before.iter().rev().zip(after.iter().rev()).take_while(|(a, b)| a == b).count();
        old.extend(&before[..before.len() - tail]);
        new.extend(&after[..after.len() - tail]);
    }
    let changes = [("added", news(&new, &old)), ("removed", news(&old, &new))];
    let changes = changes.iter().filter(|(_, who)| !who.is_empty());
    let changes: String = changes.map(|(verb, who)| format!("{verb} {who}; ")).collect();
    if !changes.is_empty() {
        let [members, backups] = by_role(after).map(<[_]>::len);
        tracing::info!("pool {pool}: {changes}members: {members}, backups: {backups}");
    }
}

fn by_role(all: &[Member]) -> [&[Member]; 2] {
    all.split_at(all.partition_point(|member| member.role != Role::Backup)).into()
}

fn news(these: &[&Member], but_not: &[&Member]) -> String {
    let known: HashSet<_> = but_not.iter().map(|it| (&it.name, &it.address, it.role)).collect();
    let news: Vec<_> =
        these.iter().filter(|it| !known.contains(&(&it.name, &it.address, it.role))).collect();
    let mut named: Vec<_> = news.iter().take(NAMED).map(|member| member.to_string()).collect();
    if news.len() > NAMED {
        named.push(format!("and {} more", news.len() - NAMED));
    }
    named.join(", ")
}
