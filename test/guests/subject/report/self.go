package report

import "net/netip"

// Self is how a subject sees one connection to it.
type Self struct {
	// Local is what getsockname gives, and Dialled what SO_ORIGINAL_DST does.
	Local, Dialled, Caller netip.Addr
	// Link holds the addresses of eth0, in the kernel's order.
	Link []netip.Addr
}

// Call is a subject's connection to another.
type Call struct {
	From   netip.Addr
	Answer Self
}
