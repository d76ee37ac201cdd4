package sockets

import (
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// membership is a socket's in a multicast group.
type membership struct {
	Interface string
	Group     netip.Addr
	// Mode is MCAST_INCLUDE or MCAST_EXCLUDE, for the sources. Those are sockaddr_storage, one after another.
	Mode    uint32
	Sources []byte
}

// The layout of struct group_filter, which begins with a struct group_req.
const (
	storageSize                          = 128
	groupOffset, modeOffset, countOffset = 8, 136, 140
	sourcesOffset                        = 144
	ipv4AddressOffset, ipv6AddressOffset = 4, 8
)

// joinedGroups lists the groups that anything in the network namespace has joined. The kernel does not say
// which sockets have, but each can be asked for its filter of a given group.
type joinedGroups struct {
	all []joinedGroup
}

type joinedGroup struct {
	index int
	name  string
	group netip.Addr
}

func (j *joinedGroups) of(fd int) (found []membership, err error) {
	// Each membership is charged to the socket's memory for options.
	const optionMemory = 6 * 4 // SK_MEMINFO_OPTMEM
	if counters, err := (option{unix.SOL_SOCKET, unix.SO_MEMINFO}).get(fd, make([]byte, optionMemory+4)); err != nil || binary.NativeEndian.Uint32(counters[optionMemory:]) == 0 {
		return nil, err
	}
	if j.all == nil {
		// A kernel may lack either file.
		v4, _ := os.ReadFile("/proc/thread-self/net/igmp")
		v6, _ := os.ReadFile("/proc/thread-self/net/igmp6")
		j.all = append(parseIGMP(string(v4)), parseIGMP6(string(v6))...)
	}
	for _, g := range j.all {
		filter, err := g.filter(fd, 0)
		if errors.Is(err, unix.EADDRNOTAVAIL) || errors.Is(err, unix.ENOPROTOOPT) || errors.Is(err, unix.EOPNOTSUPP) {
			continue
		} else if err == nil {
			filter, err = g.filter(fd, binary.NativeEndian.Uint32(filter[countOffset:]))
		}
		if err != nil {
			return nil, fmt.Errorf("read the filter of multicast group %s: %w", g.group, err)
		}
		found = append(found, membership{g.name, g.group, binary.NativeEndian.Uint32(filter[modeOffset:]), filter[sourcesOffset:]})
	}
	return found, nil
}

func (g joinedGroup) filter(fd int, sources uint32) ([]byte, error) {
	filter := append(g.request(), make([]byte, sourcesOffset-modeOffset+storageSize*int(sources))...)
	binary.NativeEndian.PutUint32(filter[countOffset:], sources)
	return option{g.level(), unix.MCAST_MSFILTER}.get(fd, filter)
}

func (g joinedGroup) level() int {
	if g.group.Is4() {
		return unix.SOL_IP
	}
	return unix.SOL_IPV6
}

// request returns a struct group_req.
func (g joinedGroup) request() []byte {
	request := make([]byte, modeOffset)
	family, offset := uint16(unix.AF_INET6), ipv6AddressOffset
	if g.group.Is4() {
		family, offset = unix.AF_INET, ipv4AddressOffset
	}
	binary.NativeEndian.PutUint32(request, uint32(g.index))
	binary.NativeEndian.PutUint16(request[groupOffset:], family)
	copy(request[groupOffset+offset:], g.group.AsSlice())
	return request
}

func (m membership) join(fd int) error {
	link, err := net.InterfaceByName(m.Interface)
	if err != nil {
		return err
	}
	g := joinedGroup{index: link.Index, group: m.Group}
	if err := (option{g.level(), unix.MCAST_JOIN_GROUP}).set(fd, g.request()); err != nil || m.Mode == unix.MCAST_EXCLUDE && len(m.Sources) == 0 {
		return err
	}
	filter := binary.NativeEndian.AppendUint32(binary.NativeEndian.AppendUint32(g.request(), m.Mode), uint32(len(m.Sources)/storageSize))
	return option{g.level(), unix.MCAST_MSFILTER}.set(fd, slices.Concat(filter, m.Sources))
}

// parseIGMP reads a line for each interface, and below it an indented one for each group.
func parseIGMP(table string) (groups []joinedGroup) {
	var link joinedGroup
	for line := range strings.Lines(table) {
		fields := strings.Fields(strings.ReplaceAll(line, ":", " "))
		if len(fields) < 2 {
			continue
		}
		if line[0] != '\t' {
			link.index, _ = strconv.Atoi(fields[0])
			link.name = fields[1]
		} else if word, err := strconv.ParseUint(fields[0], 16, 32); err == nil {
			link.group, _ = netip.AddrFromSlice(binary.NativeEndian.AppendUint32(nil, uint32(word)))
			groups = append(groups, link)
		}
	}
	return groups
}

func parseIGMP6(table string) (groups []joinedGroup) {
	for line := range strings.Lines(table) {
		var g joinedGroup
		var digits string
		_, _ = fmt.Sscan(line, &g.index, &g.name, &digits)
		address, _ := hex.DecodeString(digits)
		if g.group, _ = netip.AddrFromSlice(address); g.group.IsValid() {
			groups = append(groups, g)
		}
	}
	return groups
}
