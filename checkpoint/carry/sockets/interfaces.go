package sockets

import (
	"encoding/binary"
	"net"
	"slices"

	"golang.org/x/sys/unix"
)

// These functions must be called inside the pod's network namespace.

var (
	// multicastInterface is shown as an IPv4 address.
	multicastInterface = option{unix.SOL_IP, unix.IP_MULTICAST_IF}
	// indexOptions are shown as an interface's index.
	indexOptions = map[option]binary.ByteOrder{
		{unix.SOL_IP, unix.IP_UNICAST_IF}:       binary.BigEndian,
		{unix.SOL_IPV6, unix.IPV6_UNICAST_IF}:   binary.BigEndian,
		{unix.SOL_IPV6, unix.IPV6_MULTICAST_IF}: binary.NativeEndian,
	}
)

// interfaceName returns "" unless the value stands for an interface.
func (s setting) interfaceName() string {
	order, isIndex := indexOptions[s.Option]
	if !isIndex && s.Option != multicastInterface {
		return ""
	}
	all, _ := net.Interfaces()
	for _, candidate := range all {
		if isIndex && int(order.Uint32(s.Value)) == candidate.Index || !isIndex && slices.ContainsFunc(addressesOf(&candidate), net.IP(s.Value).Equal) {
			return candidate.Name
		}
	}
	return ""
}

// localValue is the value to set in this namespace.
func (s setting) localValue() ([]byte, error) {
	if s.Interface == "" {
		return s.Value, nil
	}
	local, err := net.InterfaceByName(s.Interface)
	if err != nil {
		return nil, err
	}
	if order, isIndex := indexOptions[s.Option]; isIndex {
		return binary.Append(nil, order, uint32(local.Index))
	}
	// The address becomes the source of what is sent, so it has to be one of this pod's.
	request := unix.IPMreqn{Ifindex: int32(local.Index)}
	if own := addressesOf(local); len(own) > 0 {
		copy(request.Address[:], own[max(slices.IndexFunc(own, net.IP(s.Value).Equal), 0)])
	}
	return binary.Append(nil, binary.NativeEndian, request)
}

// addressesOf lists those of IPv4.
func addressesOf(link *net.Interface) (found []net.IP) {
	all, _ := link.Addrs()
	for _, address := range all {
		if network, is := address.(*net.IPNet); is && network.IP.To4() != nil {
			found = append(found, network.IP.To4())
		}
	}
	return found
}
