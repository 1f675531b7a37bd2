//! A Bloom filter in which each key sets four bits of one word.
//!
//! It is filled at its largest size, and then folded in half for as long as it stays sparse. So it
//! comes out at the size that its distinct keys need, without their being counted.

/// Room for 7,000 distinct keys.
const MAX_WORDS: usize = 1024;
const MIN_WORDS: usize = 2;

/// Merging this many keys costs about what merging the words does.
const MAX_LISTED: usize = 64;

/// With more of its 64 bits set in an average word, over 2% of absent keys would seem present.
const MAX_SET_BITS: usize = 24;

/// The keys of some records. A key must be a well-mixed hash.
#[derive(Debug, Default)]
pub struct Keys {
    /// While there are few, since most batches have one topic.
    listed: Vec<u64>,
    words: Vec<u64>,
}

fn word_of(key: u64, words: usize) -> usize {
    key as usize % words
}

fn bits_of(key: u64) -> u64 {
    [40, 46, 52, 58].into_iter().fold(0, |bits, shift| bits | 1 << (key >> shift & 63))
}

impl Keys {
    /// Adds one.
    #[inline]
    pub fn insert(&mut self, key: u64) {
        if !self.words.is_empty() {
            self.words[word_of(key, MAX_WORDS)] |= bits_of(key);
        } else if self.listed.len() < MAX_LISTED {
            self.listed.push(key);
        } else {
            self.use_words();
            self.insert(key);
        }
    }

    pub(super) fn merge(&mut self, other: &Self) {
        other.listed.iter().for_each(|key| self.insert(*key));
        if !other.words.is_empty() {
            self.use_words();
            self.words.iter_mut().zip(&other.words).for_each(|(word, other)| *word |= other);
        }
    }

    /// The filter, which gives up precision to stay within `max_bytes`.
    pub(super) fn fold(mut self, max_bytes: usize) -> Vec<u64> {
        self.use_words();
        let mut words = self.words;
        while words.len() > MIN_WORDS {
            let (is_too_large, half) = (size_of_val(&*words) > max_bytes, words.len() / 2);
            let (low, high) = words.split_at_mut(half);
            let set = low.iter().zip(&*high).map(|(low, high)| (low | high).count_ones() as usize);
            if set.sum::<usize>() > half * MAX_SET_BITS && !is_too_large {
                break;
            }
            low.iter_mut().zip(high).for_each(|(low, high)| *low |= *high);
            words.truncate(half);
        }
        words
    }

    fn use_words(&mut self) {
        self.words.resize(MAX_WORDS, 0);
        std::mem::take(&mut self.listed).into_iter().for_each(|key| self.insert(key));
    }
}

/// The keys of a few neighbouring records, as an index holds them.
#[derive(Clone, Copy, Debug)]
pub struct KeyFilter<'a>(pub(super) &'a [[u8; 8]]);

impl KeyFilter<'_> {
    /// False only if none of the records has `key`.
    pub fn may_have(&self, key: u64) -> bool {
        let word = |words: &[[u8; 8]]| u64::from_le_bytes(words[word_of(key, words.len())]);
        self.0.is_empty() || word(self.0) & bits_of(key) == bits_of(key)
    }
}
