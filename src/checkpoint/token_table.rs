//! Routing by token id.

use std::fmt;

use super::file::StoredTensor;
use crate::Result;
use crate::error::require;
use crate::ops::MoeConfig;

/// The experts of every token of the vocabulary, in a hash-routed layer.
#[derive(Clone)]
pub struct TokenTable {
    ids: Vec<i32>,
    top_k: usize,
}

impl TokenTable {
    pub(super) fn read(
        tensor: &StoredTensor,
        vocabulary: usize,
        layer: &MoeConfig,
    ) -> Result<Self> {
        let MoeConfig { experts, top_k, .. } = *layer;
        tensor.expect_shape(&[vocabulary, top_k])?;
        let ids = tensor.integers()?;
        if let Some(id) = ids.iter().find(|id| !(0..experts as i64).contains(id)) {
            return Err(tensor.problem(format!("names expert {id}, but there are {experts}")));
        }
        Ok(Self { ids: ids.into_iter().map(|id| id as i32).collect(), top_k })
    }

    /// The number of token ids.
    pub fn vocabulary(&self) -> usize {
        self.ids.len() / self.top_k
    }

    /// The whole table, `[vocabulary, top_k]`, for looking tokens up on a device.
    pub fn as_slice(&self) -> &[i32] {
        &self.ids
    }

    /// Returns the `[tokens, top_k]` ids for [`MoeLayerArgs::ids`](crate::ops::MoeLayerArgs::ids).
    pub fn experts_of(&self, input_ids: &[i64]) -> Result<Vec<i32>> {
        let vocabulary = self.vocabulary();
        let mut experts = Vec::with_capacity(input_ids.len() * self.top_k);
        for &token in input_ids {
            let known = (0..vocabulary as i64).contains(&token);
            require!(known, "experts_of", "input_ids", "be in 0..{vocabulary}", token);
            experts.extend(&self.ids[token as usize * self.top_k..][..self.top_k]);
        }
        Ok(experts)
    }
}

impl fmt::Debug for TokenTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TokenTable([{}, {}])", self.vocabulary(), self.top_k)
    }
}
