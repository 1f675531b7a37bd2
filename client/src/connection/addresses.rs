//! The addresses that a client tries: those it was given, and those that a cluster has told it of.

use holdline_protocol::address::Address;
use holdline_protocol::login::Nodes;

/// Which node of a cluster a client does best on. Any node serves it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Preference {
    /// It saves a hop.
    Leader,
    /// One of those that it was given, at random, so that subscribers spread out.
    Spread,
    None,
}

pub(super) struct Addresses {
    /// The one that worked last comes first.
    pub all: Vec<Address>,
    given: Vec<Address>,
    /// Whose nodes the others are.
    cluster: Option<u64>,
}

impl Addresses {
    pub fn new(given: Vec<Address>) -> Self {
        Self { all: given.clone(), given, cluster: None }
    }

    /// Another broker may have come to answer at an address that was learnt. It is then forgotten.
    pub fn admit(&mut self, address: &Address, nodes: Option<&Nodes>) -> bool {
        let is_right = self.given.contains(address) || nodes.map(|nodes| nodes.id) == self.cluster;
        self.all.retain(|other| is_right || other != address);
        is_right
    }

    pub fn put_first(&mut self, address: &Address) {
        let place = self.all.iter().position(|other| other == address);
        self.all.rotate_left(place.unwrap_or(0));
    }

    /// Takes in what the node at `address` has said. Gives another that the client would prefer.
    pub fn learn(&mut self, address: &Address, nodes: &Nodes, wish: Preference) -> Option<Address> {
        // What was secured stays so, and needs no feature that this build lacks.
        let is_alike = |other: &Address| {
            let [own, new] = [address, other].map(Address::scheme);
            matches!(other, Address::Host(_))
                && (new.is_tls, new.is_web, new.is_mqtt) == (own.is_tls, own.is_web, false)
        };
        let told = Vec::from_iter(nodes.others.iter().map(|url| url.parse().ok().filter(is_alike)));
        let is_news = self.cluster.replace(nodes.id) != Some(nodes.id);
        // A node with no leader knows of no others, and they are needed most then.
        if is_news || !told.is_empty() {
            let is_kept = |one: &Address| one == address || self.given.contains(one);
            self.all.retain(|one| is_kept(one) || told.contains(&Some(one.clone())));
        }
        for new in told.iter().flatten() {
            if !self.all.contains(new) {
                self.all.push(new.clone());
            }
        }
        match wish {
            Preference::Leader => told.into_iter().nth(nodes.leader?.into())?,
            Preference::Spread if is_news => {
                fastrand::shuffle(&mut self.all);
                fastrand::choice(&self.given).filter(|chosen| *chosen != address).cloned()
            }
            Preference::Spread | Preference::None => None,
        }
    }
}
