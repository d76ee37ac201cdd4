package machine

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAnAddressIsNotTakenForAPartOfAnother(t *testing.T) {
	v4, v6 := netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("fd00::1")
	for text, want := range map[string]bool{
		"IP=10.0.0.1": true, "http://10.0.0.1:80": true, "10.0.0.12,10.0.0.1\x00": true, "[fd00::1]:80": true,
		"10.0.0.12": false, "110.0.0.1": false, "fd00::1a": false, "fd00::1:2": false, "": false,
	} {
		assert.Equal(t, want, mentions(text, v4) || mentions(text, v6), text)
	}
}
