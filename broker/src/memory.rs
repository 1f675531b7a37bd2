//! One budget for the memory that clients make the broker hold: frames on their way in and out,
//! filters, and groups' events.
//!
//! Nothing waits for it, since a client that stalls would then stall the rest. Past half of it,
//! subscribers take less at a time and groups stop growing. Past all of it, holders are
//! disconnected, and so resume with nothing held and nothing lost: those of the user that holds the
//! most, and of them the longest without progress. The very oldest are spared, or large frames on
//! slow links could cut each other off for ever.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use hashbrown::HashMap;
use holdline_protocol::error::ErrorCode;

use crate::dismissal::Dismissal;
use crate::limits::UNCOUNTED_BYTES;

pub struct Memory {
    limit: usize,
    is_short: AtomicBool,
    book: Mutex<Book>,
}

/// Where some bytes lie, and how many they are.
type Piece = (usize, usize);

#[derive(Default)]
struct Book {
    /// By their last progress, oldest first.
    holdings: BTreeMap<u64, Holding>,
    next_serial: u64,
    /// How many holdings have each piece. One event for a thousand subscribers counts once.
    pieces: HashMap<Piece, u32>,
    total: usize,
    /// What each holding that is dismissed has yet to let go of, and all of them.
    leaving: HashMap<u64, usize>,
    leaving_bytes: usize,
}

struct Holding {
    own: usize,
    pieces: Vec<Piece>,
    party: u64,
    dismissal: Arc<Dismissal>,
}

/// One connection or group, as the budget sees it.
#[derive(Clone)]
pub struct Payer {
    memory: Arc<Memory>,
    /// The same for all that are judged together.
    party: Arc<AtomicU64>,
    pub dismissal: Arc<Dismissal>,
}

/// What one part of a payer holds. Dropping it gives that back.
pub struct Tab {
    pub payer: Payer,
    /// Its holding, and the size of that.
    entry: Option<(u64, usize)>,
    has_progressed: bool,
}

impl Memory {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, is_short: false.into(), book: Mutex::default() })
    }

    pub fn held(&self) -> usize {
        self.book.lock().unwrap().total
    }

    pub fn payer(self: &Arc<Self>) -> Payer {
        Payer { memory: self.clone(), party: Arc::default(), dismissal: Arc::default() }
    }
}

impl Payer {
    pub fn tab(&self) -> Tab {
        Tab { payer: self.clone(), entry: None, has_progressed: false }
    }

    /// Puts it with the others of this user, or of this address.
    pub fn join(&self, party: impl Hash) {
        self.party
            .store(BuildHasherDefault::<DefaultHasher>::new().hash_one(party), Ordering::Relaxed);
    }

    /// A new payer of the same party.
    pub fn another(&self) -> Self {
        Self { dismissal: Arc::default(), ..self.clone() }
    }

    /// Whether to hold as little as will do.
    pub fn is_short(&self) -> bool {
        self.memory.is_short.load(Ordering::Relaxed)
    }
}

impl Tab {
    /// What it held has gone on its way, so whatever it holds next is new.
    pub fn note_progress(&mut self) {
        self.has_progressed = true;
    }

    pub fn hold(&mut self, bytes: usize) -> Result<(), ErrorCode> {
        self.hold_shared(bytes, [].into_iter())
    }

    /// States all that it now holds. An error means that its payer is dismissed.
    pub fn hold_shared<'a>(
        &mut self,
        mut own: usize,
        shared: impl Iterator<Item = &'a Bytes>,
    ) -> Result<(), ErrorCode> {
        let mut pieces = Vec::new();
        for bytes in shared {
            match bytes.len() {
                small @ ..UNCOUNTED_BYTES => own += small,
                large => pieces.push((bytes.as_ptr().addr(), large)),
            }
        }
        let holding = (own > UNCOUNTED_BYTES || !pieces.is_empty()).then(|| Holding {
            own,
            pieces,
            party: self.payer.party.load(Ordering::Relaxed),
            dismissal: self.payer.dismissal.clone(),
        });
        let size = holding.as_ref().map(Holding::size);
        if size != self.entry.map(|(_, size)| size) || (size.is_some() && self.has_progressed) {
            self.replace(holding);
        }
        self.payer.dismissal.reason().map_or(Ok(()), Err)
    }

    fn replace(&mut self, holding: Option<Holding>) {
        let Memory { limit, is_short, book } = &*self.payer.memory;
        let (book, old) = (&mut *book.lock().unwrap(), self.entry.take());
        if let Some((serial, _)) = old
            && book.remove(serial).is_none()
        {
            book.leaving_bytes -= book.leaving.remove(&serial).expect("it was dismissed");
        }
        if let Some(holding) = holding {
            let kept = old.filter(|_| !self.has_progressed).map(|(serial, _)| serial);
            let (serial, size) = (kept.unwrap_or(book.next_serial), holding.size());
            (self.entry, self.has_progressed) = (Some((serial, size)), false);
            book.next_serial += 1;
            book.insert(serial, holding);
            // Those that are dismissed must first get their turn to run.
            let has_grown = old.is_none_or(|(_, before)| size > before);
            if self.payer.dismissal.reason().is_some()
                || (has_grown && book.total > *limit && book.leaving_bytes > limit / 4)
            {
                book.dismiss(serial);
            }
            if book.total > *limit {
                book.shed(*limit);
            }
        }
        is_short.store(book.total > limit / 2, Ordering::Relaxed);
    }
}

impl Drop for Tab {
    fn drop(&mut self) {
        if self.entry.is_some() {
            self.replace(None);
        }
    }
}

impl Holding {
    fn size(&self) -> usize {
        self.own + self.pieces.iter().map(|(_, length)| length).sum::<usize>()
    }
}

impl Book {
    fn insert(&mut self, serial: u64, holding: Holding) {
        self.total += holding.own;
        for piece in &holding.pieces {
            let holders = self.pieces.entry(*piece).or_default();
            self.total += if *holders == 0 { piece.1 } else { 0 };
            *holders += 1;
        }
        self.holdings.insert(serial, holding);
    }

    fn remove(&mut self, serial: u64) -> Option<Holding> {
        let holding = self.holdings.remove(&serial)?;
        self.total -= holding.own;
        for piece in &holding.pieces {
            let holders = self.pieces.get_mut(piece).expect("each piece of a holding is counted");
            *holders -= 1;
            if *holders == 0 {
                self.pieces.remove(piece);
                self.total -= piece.1;
            }
        }
        Some(holding)
    }

    fn dismiss(&mut self, serial: u64) {
        let before = self.total;
        let holding = self.remove(serial).expect("it is in the book");
        self.leaving.insert(serial, before - self.total);
        self.leaving_bytes += before - self.total;
        holding.dismissal.give(ErrorCode::OUT_OF_MEMORY);
    }

    fn share_of(&self, holding: &Holding) -> usize {
        let shares = holding.pieces.iter().map(|piece| piece.1 / self.pieces[piece] as usize);
        holding.own + shares.sum::<usize>()
    }

    /// It frees a little more than it must, so that this look at every holding is rare.
    fn shed(&mut self, limit: usize) {
        // Each holding's rank is what its party holds in it and in younger ones.
        let mut by_party = HashMap::<_, usize>::new();
        self.holdings
            .values()
            .for_each(|one| *by_party.entry(one.party).or_default() += self.share_of(one));
        let (mut spared_bytes, mut ranked) = (0, Vec::new());
        for (serial, holding) in &self.holdings {
            let (size, rank) = (self.share_of(holding), by_party.entry(holding.party).or_default());
            let room = if spared_bytes == 0 { limit / 2 } else { limit / 4 };
            if spared_bytes + size <= room && ranked.is_empty() {
                spared_bytes += size;
            } else {
                ranked.push((Reverse(*rank), *serial));
            }
            *rank -= size;
        }
        ranked.sort_unstable();
        for (_, serial) in ranked {
            if self.total > limit - limit / 16 {
                self.dismiss(serial);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn holder(memory: &Arc<Memory>, bytes: usize) -> Tab {
        let mut tab = memory.payer().tab();
        let _ = tab.hold(bytes);
        tab
    }

    fn dismissed(tabs: &[Tab]) -> Vec<usize> {
        (0..tabs.len()).filter(|index| tabs[*index].payer.dismissal.reason().is_some()).collect()
    }

    #[test]
    fn the_longest_stalled_goes_but_the_very_oldest_may_finish() {
        let memory = Memory::new(8 * MIB);
        let mut tabs = Vec::from_iter((0..8).map(|_| holder(&memory, MIB)));
        tabs[2].note_progress();
        tabs[2].hold(MIB).unwrap();
        tabs.push(holder(&memory, MIB));
        assert_eq!(dismissed(&tabs), [3, 4]);
        assert_eq!(tabs[3].hold(2 * MIB), Err(ErrorCode::OUT_OF_MEMORY));
        assert_eq!(dismissed(&tabs), [3, 4]);

        assert!(memory.payer().is_short());
        drop(tabs);
        let book = memory.book.lock().unwrap();
        assert_eq!((book.total, book.leaving_bytes, memory.payer().is_short()), (0, 0, false));
    }

    #[test]
    fn newcomers_are_refused_until_those_that_were_dismissed_have_gone() {
        let memory = Memory::new(8 * MIB);
        let tabs = Vec::from_iter((0..13).map(|_| holder(&memory, MIB)));
        assert_eq!(dismissed(&tabs), [2, 3, 4, 5, 12]);
    }

    #[test]
    fn a_user_that_hoards_pushes_out_only_its_own() {
        let memory = Memory::new(8 * MIB);
        let mut tabs = Vec::from_iter((0..2).map(|_| holder(&memory, MIB)));
        let mut slow = memory.payer().tab();
        slow.payer.join("another");
        for _ in 0..50 {
            slow.hold(MIB).unwrap();
            tabs.push(holder(&memory, MIB));
            tabs.retain(|tab| tab.payer.dismissal.reason().is_none());
        }
    }

    #[test]
    fn one_event_for_many_subscribers_counts_once() {
        let (memory, event) = (Memory::new(8 * MIB), Bytes::from(vec![0; 3 * MIB]));
        let mut tabs = Vec::from_iter((0..1000).map(|_| memory.payer().tab()));
        tabs.iter_mut().for_each(|tab| tab.hold_shared(0, [&event].into_iter()).unwrap());
        assert_eq!(memory.book.lock().unwrap().total, 3 * MIB);

        let mut hoard = memory.payer().tab();
        hoard.payer.join("another");
        assert!(hoard.hold(6 * MIB).is_err() && dismissed(&tabs).is_empty());
    }
}
