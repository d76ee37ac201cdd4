//go:build !amd64

package sleepers

// Find finds none: here the kernel shows CRIU the call as one to be made again.
func Find([]int) []Thread { return nil }

// Freeze calls freeze.
func Freeze(_ []Thread, freeze func() error) error { return freeze() }

// Mend has nothing to do.
func Mend(string) error { return nil }

// Mark has nothing to do.
func Mark(Thread) {}
