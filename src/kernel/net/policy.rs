//! Routing rules (`ip rule`) that bring replies to our device.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_core::NLM_F_CREATE;
use netlink_packet_route::RouteNetlinkMessage::{DelRule, GetRule, NewRule};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};

use super::Net;
use super::netlink::address_family;
use crate::kernel::Family;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub to: IpAddr,
    pub table: u32,
}

pub struct Policy<'a>(pub(super) &'a Net);

impl Policy<'_> {
    /// With no priority named, the kernel puts it first after the local table.
    pub fn add(&self, rule: &Rule) -> io::Result<()> {
        self.0.change(NewRule(message(rule)), NLM_F_CREATE)
    }

    pub fn delete(&self, rule: &Rule) -> io::Result<()> {
        self.0.change(DelRule(message(rule)), 0)
    }

    /// Deletes every rule that leads to a table.
    pub fn delete_all_to(&self, table: u32) {
        for family in Family::ALL {
            // Each request deletes one.
            (0..1024).find(|_| self.0.change(DelRule(to_table(family, table)), 0).is_err());
        }
    }

    /// The table and the destination of each rule, in order. Table 0 stands for any other action.
    pub fn rules(&self, family: Family) -> io::Result<Vec<(u32, Option<IpAddr>)>> {
        let mut request = RuleMessage::default();
        request.header.family = address_family(family);
        let mut rules = Vec::new();
        self.0.dump(GetRule(request), |reply| {
            let NewRule(RuleMessage { attributes, .. }) = reply else { return };
            rules.push(attributes.iter().fold((0, None), |(table, to), attribute| match attribute {
                RuleAttribute::Table(table) => (*table, to),
                RuleAttribute::Destination(to) => (table, Some(*to)),
                _ => (table, to),
            }));
        })?;
        Ok(rules)
    }
}

fn to_table(family: Family, table: u32) -> RuleMessage {
    let mut message = RuleMessage::default();
    message.header.family = address_family(family);
    message.header.action = RuleAction::ToTable;
    message.attributes.push(RuleAttribute::Table(table));
    message
}

fn message(rule: &Rule) -> RuleMessage {
    let mut message = to_table(Family::of(rule.to), rule.table);
    message.header.dst_len = IpNet::from(rule.to).prefix_len();
    message.attributes.push(RuleAttribute::Destination(rule.to));
    message
}
