package setup

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/google/nftables"

	"drover.dev/drover/network/kernel"
)

// ownTablePrefix begins the name of each of Drover's tables.
const ownTablePrefix = "drover-"

// ownNftables names the tables that can affect a packet, those of iptables-nft included.
func ownNftables() (found []string, err error) {
	err = kernel.WithNftables(func(conn *nftables.Conn) error {
		chains, err := conn.ListChains()
		if err != nil {
			return err
		}
		for _, c := range chains {
			if c.Hooknum == nil || strings.HasPrefix(c.Table.Name, ownTablePrefix) {
				continue
			}
			// The library fails on expressions that it cannot decode, which also means that there are rules.
			rules, err := conn.GetRules(c.Table, c)
			if err != nil || len(rules) > 0 || c.Policy != nil && *c.Policy == nftables.ChainPolicyDrop {
				found = append(found, fmt.Sprintf("firewall rules in the nftables table %q", c.Table.Name))
			}
			if err != nil {
				break // the rest of that answer may still be queued
			}
		}
		return nil
	})
	slices.Sort(found)
	return slices.Compact(found), err
}

func ownLegacyIptables() ([]string, error) {
	tables, err := readLegacyTables()
	return kernel.Collect(slices.DeleteFunc(tables, legacyTable.empty), func(t legacyTable) string { return "firewall rules in " + t.String() }), err
}

// HasFirewall reports whether the calling thread's namespace has rules that are not Drover's.
func HasFirewall() (bool, error) {
	tables, err := ownNftables()
	legacy, legacyErr := ownLegacyIptables()
	return len(tables)+len(legacy) > 0, errors.Join(err, legacyErr)
}
