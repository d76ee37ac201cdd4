package carry

import (
	"encoding/gob"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/image"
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
	kinds := []socketKind{
		{unix.AF_INET, unix.SOCK_STREAM, 0}, {unix.AF_INET, unix.SOCK_DGRAM, 0}, {unix.AF_INET6, unix.SOCK_STREAM, 0}, {unix.AF_INET6, unix.SOCK_DGRAM, 0},
		{unix.AF_UNIX, unix.SOCK_STREAM, 0}, {unix.AF_NETLINK, unix.SOCK_RAW, 0},
	}
	// The packet filter has its requests among those of IP.
	isFilters := func(o option) bool {
		return o.Level == unix.SOL_IP && o.Number >= 64 || o.Level == unix.SOL_IPV6 && o.Number >= 80
	}
	readable := 0
	for _, kind := range kinds {
		fd, err := unix.Socket(kind.family, kind.style|unix.SOCK_CLOEXEC, kind.protocol)
		if kind.family == unix.AF_INET6 && err != nil {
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
		closeFd(fd)
	}
	assert.Greater(t, readable, 200)
}

func TestAnAffinityFitsTheTarget(t *testing.T) {
	four := cpus{4, []int{0, 1, 2, 3}}
	for name, c := range map[string]struct {
		origin, target         cpus
		pinned, usable, fitted []int
	}{
		"alike":      {four, four, []int{1, 3}, four.Allowed, []int{1, 3}},
		"more":       {four, cpus{8, []int{0, 1, 2, 3, 4, 5, 6, 7}}, []int{3}, four.Allowed, []int{3}},
		"fewer":      {four, cpus{2, []int{0, 1}}, []int{1, 3}, []int{0, 1}, []int{1}},
		"exclusive":  {cpus{16, []int{4, 5}}, cpus{16, []int{8, 9}}, []int{5}, []int{8, 9}, []int{9}},
		"overlapped": {cpus{16, []int{4, 5}}, cpus{32, []int{5, 6, 20}}, []int{5}, []int{5, 6}, []int{6}},
	} {
		usable, err := c.origin.usableOn(c.target)
		require.NoError(t, err, name)
		assert.Equal(t, c.usable, usable, name)
		assert.Equal(t, c.fitted, c.origin.fit(c.pinned, usable), name)
	}
	_, err := four.usableOn(cpus{8, []int{6, 7}})
	assert.ErrorContains(t, err, "is given the CPUs 6-7, and its programs know only of the first 4")
}

func TestThreadsStayWithinTheCPUsOfASmallerOrigin(t *testing.T) {
	here, err := cpusOf(os.Getpid())
	require.NoError(t, err)
	if len(here.Allowed) < 2 {
		t.Skip("NOT TESTED: it needs two CPUs")
	}
	sleeper := exec.CommandContext(t.Context(), "sleep", "999")
	require.NoError(t, sleeper.Start())
	first := here.Allowed[:1]

	require.NoError(t, container{1: sleeper.Process.Pid}.setThreads(cpus{first[0] + 1, first}, nil))

	pinned, err := here.pinning(sleeper.Process.Pid)
	require.NoError(t, err)
	assert.Equal(t, first, pinned)
}

func TestMemoryPoliciesAreReadAsTheKernelShowsThem(t *testing.T) {
	for shown, want := range map[string][2]uint64{
		"bind:0-1,5": {2, 0b100011}, "local": {4, 0}, "prefer (many)=static:2": {5 | 1<<15, 4},
		"weighted interleave:0": {6, 1}, "bind=relative|balancing:1": {2 | 1<<14 | 1<<13, 2},
	} {
		start, p := parsePolicyLine(fmt.Sprintf("7f00 %s anon=1 N0=1\n", shown))
		mode, nodes, err := p.parse()
		require.NoError(t, err, shown)
		assert.Equal(t, [3]uint64{0x7f00, want[0], want[1]}, [3]uint64{start, mode, nodes[0]}, shown)
	}
	_, usual := parsePolicyLine("400000 default file=/bin/sh\n")
	assert.Empty(t, usual)
	_, _, err := policy("novel:1").parse()
	assert.ErrorContains(t, err, `"novel:1" is no known memory policy`)
}

func TestJoinedGroupsAreListedWithTheirInterfaces(t *testing.T) {
	v4 := "Idx\tDevice    : Count Querier\tGroup    Users Timer\tReporter\n1\tlo        :     1      V3\n\t\t\t\t010000E0     1 0:00000000\t\t0\n" +
		"17\tlongername0:     1      V3\n\t\t\t\t070707EF     1 0:00000000\t\t0\n"
	assert.Equal(t, []joinedGroup{{1, "lo", netip.MustParseAddr("224.0.0.1")}, {17, "longername0", netip.MustParseAddr("239.7.7.7")}}, parseIGMP(v4))
	assert.Equal(t, []joinedGroup{{2, "eth0", netip.MustParseAddr("ff02::fb")}}, parseIGMP6("2    eth0            ff0200000000000000000000000000fb     1 00000004 0\n"))
}

func TestACheckpointWithoutNotesIsRestoredAsItIs(t *testing.T) {
	target, err := Prepare(image.Dir(t.TempDir()))
	require.NoError(t, err)
	assert.NoError(t, target.Complete(t.Context(), "no cgroup"))
}

func TestNotesThatCannotBeReadAreRefused(t *testing.T) {
	images := image.Dir(t.TempDir())
	file, err := os.Create(notesFile(images))
	require.NoError(t, err)
	_, err = Prepare(images)
	require.ErrorContains(t, err, "read the notes on carried state")

	require.NoError(t, gob.NewEncoder(file).Encode(notes{Version: notesVersion + 1}))
	require.NoError(t, file.Close())
	_, err = Prepare(images)
	assert.ErrorContains(t, err, "have version 2, and this node reads version 1")
}
