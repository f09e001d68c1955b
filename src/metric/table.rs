//! The one syntax in which fixed metrics are declared.

/// Gives each row a `MetricId` constant, and defines a function that returns the metrics.
///
/// ```text
/// metrics! {
///     pub fn fixed_metrics() under "hwperf.jetson.";
///
///     GPU_LOAD = (17, 0) "gpu.load" [GPUS] Double Instant Unit::PERCENT,
///     "One-line help",
///     "Long help.";
/// }
/// ```
///
/// A row has its PMID's cluster and item, name, instance domain if any, type, semantics and unit.
/// Archives depend on all of these, so rows may be added but never changed.
///
/// The type of users' names is `String(Command)` or `String(Job)`, and the agent then decides who
/// gets them.
macro_rules! metrics {
    (
        $visibility:vis fn $table:ident() under $prefix:literal;
        $(
            $id:ident = ($cluster:literal, $item:literal) $name:literal $([$indom:ident])?
            $ty:ident $(($private:ident))? $semantics:ident $unit:expr, $summary:literal, $help:literal;
        )*
    ) => {
        $(pub const $id: $crate::metric::MetricId = $crate::metric::MetricId::new($cluster, $item);)*

        $visibility fn $table() -> Vec<$crate::metric::Metric> {
            vec![$(
                $crate::metric::Metric::new(
                    $id,
                    concat!($prefix, $name),
                    $crate::metric::Type::$ty,
                    $crate::metric::Semantics::$semantics,
                    $unit,
                )
                $(.over($indom))?
                $(.private($crate::metric::PrivateName::$private))?
                .help($summary, $help)
            ),*]
        }
    };
}
pub(crate) use metrics;
