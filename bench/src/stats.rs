//! Medians, and how far they can be trusted.

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let values = sorted(values);
    match values.len() {
        0 => f64::NAN,
        count => values[(count - 1) / 2].midpoint(values[count / 2]),
    }
}

pub fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let values = sorted(values);
    values.get((values.len() as f64 * share) as usize).copied().unwrap_or(f64::NAN)
}

/// The median of each round's ratio, and half the width of its 95% confidence interval.
pub fn ratio(rates: &[f64], baseline: &[f64]) -> String {
    let ratios = sorted(rates.iter().zip(baseline).map(|(rate, baseline)| rate / baseline));
    // How many rounds fall below the true median is binomial, whatever the noise looks like.
    let count = ratios.len() as f64;
    let outside = ((count + 1.0) / 2.0 - 0.98 * count.sqrt()).round().max(1.0) as usize - 1;
    let inside = &ratios[outside..ratios.len() - outside];
    let width = inside.last().zip(inside.first()).map_or(f64::NAN, |(high, low)| high - low);
    format!("{:.2}±{:.2}", median(ratios), width / 2.0)
}

fn sorted(values: impl IntoIterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_unstable_by(f64::total_cmp);
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_that_was_slow_for_both_leaves_the_ratio_alone() {
        assert_eq!(ratio(&[90.0, 9.0, 90.0], &[100.0, 10.0, 100.0]), "0.90±0.00");
    }

    #[test]
    fn the_interval_of_twenty_rounds_is_from_the_sixth_to_the_fifteenth() {
        let rates: Vec<_> = (1..=20).map(f64::from).collect();
        assert_eq!(ratio(&rates, &[1.0; 20]), "10.50±4.50");
    }
}
