package checkpoint

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
)

// sockets returns a descriptor of each, by inode. Its pid is the node's.
func (p Pod) sockets() map[uint32]proc.Descriptor {
	held := map[uint32]proc.Descriptor{}
	for _, pid := range pidsOf(p.Containers) {
		for fd, name := range proc.Descriptors(pid) {
			if inode := proc.SocketOf(name); inode != 0 {
				held[inode] = proc.Descriptor{Pid: pid, Fd: fd}
			}
		}
	}
	return held
}

// SocketAddresses returns the IP addresses that the pod's sockets have. It passes over what is closed meanwhile.
func (p Pod) SocketAddresses() (addrs []netip.Addr) {
	for _, d := range p.sockets() {
		_ = proc.BorrowIfOpen(d.Pid, d.Fd, func(own int) error {
			name, err := unix.Getsockname(own)
			switch name := name.(type) {
			case *unix.SockaddrInet4:
				addrs = append(addrs, netip.AddrFrom4(name.Addr))
			case *unix.SockaddrInet6:
				addrs = append(addrs, netip.AddrFrom16(name.Addr).Unmap())
			}
			return err
		})
	}
	return addrs
}

// Strangers returns those of the sockets that no process of the pod has open. While a descriptor is on its way
// from one process to another, any may be that one, so it returns none.
func (p Pod) Strangers(inodes []uint32) []uint32 {
	if len(inodes) == 0 {
		return nil
	}
	held := p.sockets()
	if inodes = slices.DeleteFunc(inodes, func(inode uint32) bool { return held[inode].Pid != 0 }); len(inodes) == 0 {
		return nil
	}
	for _, d := range held {
		info, _ := proc.Info(d.Pid, d.Fd) // It may have been closed.
		if passing := proc.Field(info, "scm_fds"); passing != "" && passing != "0" {
			return nil
		}
	}
	return inodes
}
