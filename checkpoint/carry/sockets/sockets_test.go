package sockets

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc/reach"
)

// uncarried are the options that can be read, and are no setting or are kept by CRIU.
var uncarried = map[int][]int{
	unix.SOL_SOCKET: {
		unix.SO_REUSEADDR, unix.SO_REUSEPORT, unix.SO_SNDBUF, unix.SO_RCVBUF, unix.SO_BUF_LOCK, unix.SO_RCVLOWAT, unix.SO_RCVTIMEO_OLD, unix.SO_SNDTIMEO_OLD,
		unix.SO_RCVTIMEO_NEW, unix.SO_SNDTIMEO_NEW, unix.SO_BINDTODEVICE, unix.SO_BINDTOIFINDEX, unix.SO_GET_FILTER,
		unix.SO_TYPE, unix.SO_ERROR, unix.SO_BSDCOMPAT, unix.SO_PEERCRED, unix.SO_SNDLOWAT, unix.SO_ACCEPTCONN, unix.SO_PEERSEC, unix.SO_PROTOCOL, unix.SO_DOMAIN,
		unix.SO_BPF_EXTENSIONS, unix.SO_MEMINFO, unix.SO_INCOMING_NAPI_ID, unix.SO_COOKIE, unix.SO_NETNS_COOKIE, unix.SO_PEERNAME,
	},
	unix.SOL_IP:      {unix.IP_PKTOPTIONS, unix.IP_PROTOCOL},
	unix.SOL_IPV6:    {unix.IPV6_V6ONLY, unix.IPV6_2292PKTOPTIONS},
	unix.SOL_TCP:     {unix.TCP_INFO, unix.TCP_QUICKACK, unix.TCP_THIN_DUPACK, unix.TCP_REPAIR, unix.TCP_TIMESTAMP, unix.TCP_CC_INFO, unix.TCP_SAVED_SYN, unix.TCP_ULP, unix.TCP_ZEROCOPY_RECEIVE, tcpIsMPTCP},
	unix.SOL_UDP:     nil,
	unix.SOL_NETLINK: {unix.NETLINK_LIST_MEMBERSHIPS},
}

const tcpIsMPTCP = 43

func TestEveryOptionOfThisKernelIsAccountedFor(t *testing.T) {
	kinds := []reach.SocketKind{
		{Family: unix.AF_INET, Style: unix.SOCK_STREAM}, {Family: unix.AF_INET, Style: unix.SOCK_DGRAM}, {Family: unix.AF_INET6, Style: unix.SOCK_STREAM}, {Family: unix.AF_INET6, Style: unix.SOCK_DGRAM},
		{Family: unix.AF_UNIX, Style: unix.SOCK_STREAM}, {Family: unix.AF_NETLINK, Style: unix.SOCK_RAW},
	}
	// The packet filter has its requests among those of IP.
	isFilters := func(o option) bool {
		return o.Level == unix.SOL_IP && o.Number >= 64 || o.Level == unix.SOL_IPV6 && o.Number >= 80
	}
	readable := 0
	for _, kind := range kinds {
		fd, err := unix.Socket(kind.Family, kind.Style|unix.SOCK_CLOEXEC, kind.Protocol)
		if kind.Family == unix.AF_INET6 && err != nil {
			continue
		}
		require.NoError(t, err)
		for level, others := range uncarried {
			for number := range 128 {
				o := option{level, number}
				if isFilters(o) {
					continue
				}
				if _, err := o.get(fd, make([]byte, longestValue)); err != nil {
					continue
				}
				readable++
				carried := slices.ContainsFunc(carriedOptions, func(g optionGroup) bool { return g.level == level && slices.Contains(g.numbers, number) })
				assert.True(t, carried || slices.Contains(others, number), "option %d of level %d of %v", number, level, kind)
			}
		}
		reach.Close(fd)
	}
	assert.Greater(t, readable, 200)
}

func TestJoinedGroupsAreListedWithTheirInterfaces(t *testing.T) {
	v4 := "Idx\tDevice    : Count Querier\tGroup    Users Timer\tReporter\n1\tlo        :     1      V3\n\t\t\t\t010000E0     1 0:00000000\t\t0\n" +
		"17\tlongername0:     1      V3\n\t\t\t\t070707EF     1 0:00000000\t\t0\n"
	assert.Equal(t, []joinedGroup{{1, "lo", netip.MustParseAddr("224.0.0.1")}, {17, "longername0", netip.MustParseAddr("239.7.7.7")}}, parseIGMP(v4))
	assert.Equal(t, []joinedGroup{{2, "eth0", netip.MustParseAddr("ff02::fb")}}, parseIGMP6("2    eth0            ff0200000000000000000000000000fb     1 00000004 0\n"))
}
