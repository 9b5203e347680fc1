//! Reading a descriptor's values from the arguments of a call.

use moekit::View;
use moekit::ops::WeightFormat;

use crate::call::Call;
use crate::error::Result;

impl Call<'_> {
    /// The sizes of an operand that has to have `RANK` axes.
    pub fn sizes<const RANK: usize>(&self, name: &str, view: View<'_>) -> Result<[usize; RANK]> {
        let wrong = |_| self.invalid(name, format_args!("have {RANK} axes"), view.shape());
        view.shape().try_into().map_err(wrong)
    }

    pub fn count(&self, name: &str, value: i64) -> Result<usize> {
        value.try_into().map_err(|_| self.invalid(name, "not be negative", value))
    }

    pub fn optional_count(&self, name: &str, value: Option<i64>) -> Result<Option<usize>> {
        value.map(|value| self.count(name, value)).transpose()
    }

    /// The batch, rows and columns of an operand whose first of three axes is optional.
    pub fn matrices(&self, name: &str, view: View<'_>) -> Result<(Option<usize>, usize, usize)> {
        match *view.shape() {
            [rows, columns] => Ok((None, rows, columns)),
            [batch, rows, columns] => Ok((Some(batch), rows, columns)),
            _ => Err(self.invalid(name, "have 2 or 3 axes", view.shape())),
        }
    }

    pub fn weight_format(&self, name: &str, given: &str) -> Result<WeightFormat> {
        given.parse().map_err(|error| match error {
            moekit::Error::Invalid { rule, .. } => self.invalid(name, rule, given),
            other => other.into(),
        })
    }

    pub fn choice<T: Copy, const N: usize>(
        &self,
        name: &str,
        given: &str,
        choices: [(&str, T); N],
    ) -> Result<T> {
        let found = choices.iter().find(|(text, _)| *text == given).map(|&(_, value)| value);
        found.ok_or_else(|| {
            self.invalid(name, format_args!("be one of {:?}", choices.map(|(text, _)| text)), given)
        })
    }
}
