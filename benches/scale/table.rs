//! Prints figures at two sizes, and the one as a multiple of the other, as Markdown.

use crate::figures::abbreviate;

/// The figures at one size, each with its title.
pub type Column = Vec<(&'static str, f64)>;

pub fn print(things: &str, sizes: [u16; 2], [small, large]: [Column; 2]) {
    println!("\n| {things} | {} | {} | Ratio |\n|---|---|---|---|", sizes[0], sizes[1]);
    for ((title, small), (_, large)) in small.into_iter().zip(large) {
        let ratio = large / small;
        println!("| {title} | {} | {} | {ratio:.1} |", abbreviate(small), abbreviate(large));
    }
}
