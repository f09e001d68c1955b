//! The keys that keep an entry to some processors.

use serde::Deserialize;

use super::super::machine::{Processor, Vendor};
use crate::text::shorten;

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub enum ProcessorPattern {
    Any,
    Arm,
    /// The first fields of [`Processor::cpuid`]: the family, model and stepping, or fewer.
    X86 {
        vendor: Vendor,
        numbers: Vec<u32>,
    },
}

impl ProcessorPattern {
    pub fn matches(&self, processor: &Processor) -> bool {
        let own = [processor.family, processor.model, processor.stepping];
        match self {
            Self::Any => true,
            Self::Arm => processor.vendor == Vendor::Arm,
            Self::X86 { vendor, numbers } => {
                *vendor == processor.vendor && own.starts_with(numbers)
            }
        }
    }

    /// How specific the pattern is. A higher number matches fewer processors.
    pub fn closeness(&self) -> usize {
        match self {
            Self::Any => 0,
            Self::Arm => 1,
            Self::X86 { numbers, .. } => 1 + numbers.len(),
        }
    }

    fn parse(key: &str) -> Option<Self> {
        let key = key.to_ascii_lowercase();
        let mut fields = key.split('-');
        let vendor = match fields.next()? {
            "intel" | "genuineintel" => Vendor::Intel,
            "amd" | "authenticamd" => Vendor::Amd,
            _ if key == "arm" => return Some(Self::Arm),
            _ => return (key == "default").then_some(Self::Any),
        };
        // As in perf: the family is decimal, the model and the stepping hexadecimal.
        let number = |(radix, digits)| u32::from_str_radix(digits, radix).ok();
        let numbers =
            [10, 16, 16].into_iter().zip(&mut fields).map(number).collect::<Option<_>>()?;
        fields.next().is_none().then_some(Self::X86 { vendor, numbers })
    }
}

impl TryFrom<String> for ProcessorPattern {
    type Error = String;

    fn try_from(key: String) -> Result<Self, String> {
        Self::parse(&key).ok_or_else(|| {
            format!(
                "an entry's name cannot hold a dot, and {:?} is no processor: expected intel, amd, arm, default or a CPUID such as GenuineIntel-6-8F",
                shorten(&key, 80)
            )
        })
    }
}
