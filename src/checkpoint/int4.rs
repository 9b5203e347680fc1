//! How each tool packs INT4 into 32-bit words. All of them store a code or a zero point plus 8.

use std::ops::Range;

/// The nibbles of a word.
pub(super) const PER_WORD: usize = 8;

/// Where AWQ puts each of eight neighbours in their word.
const AWQ_NIBBLES: [usize; PER_WORD] = [0, 4, 1, 5, 2, 6, 3, 7];

/// For a matrix `[n, k]` with `g` groups in a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Packing {
    /// compressed-tensors: codes `[n, k / 8]`, scales `[n, g]`, zero points `[n / 8, g]`.
    Rows,
    /// Codes `[k / 8, n]`, scales `[g, n]`, zero points `[g, n / 8]`. In its first format, those
    /// are stored less 1.
    Gptq { less_one: bool },
    /// Codes `[k, n / 8]`, and the rest in GPTQ's shapes.
    Awq,
}

impl Packing {
    /// Whether its tensors have the inputs on their first axis.
    pub fn is_transposed(self) -> bool {
        self != Self::Rows
    }

    pub fn code_shape(self, [n, k]: [usize; 2]) -> [usize; 2] {
        match self {
            Self::Rows => [n, k / PER_WORD],
            Self::Gptq { .. } => [k / PER_WORD, n],
            Self::Awq => [k, n / PER_WORD],
        }
    }

    pub fn zero_point_shape(self, [n, groups]: [usize; 2]) -> [usize; 2] {
        if self.is_transposed() { [groups, n / PER_WORD] } else { [n / PER_WORD, groups] }
    }

    /// The zero point of `[row, group]`, from the `words` of a grid of this `shape`.
    pub fn zero_point(self, words: &[u8], shape: [usize; 2], [row, group]: [usize; 2]) -> i8 {
        let (across, place) = (row / PER_WORD, row % PER_WORD);
        let at = match self.is_transposed() {
            true => group * (shape[0] / PER_WORD) + across,
            false => across * shape[1] + group,
        };
        let word = u32::from_le_bytes(words.as_chunks().0[at]);
        let (word, place) = match self {
            // The 1 is taken from the whole word, so a nibble of 0 borrows from the next.
            Self::Gptq { less_one: true } => (word.wrapping_add(0x1111_1111), place),
            Self::Gptq { less_one: false } | Self::Rows => (word, place),
            Self::Awq => (word, AWQ_NIBBLES[place]),
        };
        (word >> (4 * place) & 0xF) as i8 - 8
    }
}

/// Copies some columns of one row of an AWQ matrix of `n` rows to `to`, which is the whole row.
pub(super) fn gather_awq(words: &[u8], n: usize, row: usize, bytes: Range<usize>, to: &mut [u8]) {
    let place = AWQ_NIBBLES[row % PER_WORD];
    let (first, shift) = (row / PER_WORD * 4 + place / 2, place % 2 * 4);
    let nibble = |column: usize| words[column * (n / 2) + first] >> shift & 0xF;
    for at in bytes {
        to[at] = nibble(2 * at) | nibble(2 * at + 1) << 4;
    }
}

/// Turns stored codes into two's complement, or back.
pub(super) fn flip_signs(codes: &mut [u8]) {
    codes.iter_mut().for_each(|pair| *pair ^= 0x88);
}

/// Whole runs of eight rows of zero points, as [`Packing::Rows`] stores them.
pub(super) fn pack_zero_points(zero_points: &[u8], groups: usize) -> Vec<u8> {
    let word = |rows: &[u8], group: usize| {
        let nibble = |row: usize| u32::from((rows[row * groups + group] ^ 8) & 0xF) << (4 * row);
        (0..PER_WORD).map(nibble).sum::<u32>().to_le_bytes()
    };
    let runs = zero_points.chunks(PER_WORD * groups);
    runs.flat_map(|rows| (0..groups).flat_map(move |group| word(rows, group))).collect()
}
