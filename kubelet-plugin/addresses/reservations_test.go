package addresses

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestHalfOfARangeCanBeReserved(t *testing.T) {
	ranges := []netip.Prefix{netip.MustParsePrefix("10.0.0.0/26"), netip.MustParsePrefix("fd00::/64")}
	for addr, want := range map[string]int{"10.0.0.9": 32, "fd00::9": 2048, "10.9.9.9": 128} {
		assert.Equal(t, want, limitOf(rangeOf(netip.MustParseAddr(addr), ranges)), addr)
	}
}
