// Command containerd-shim-drover-v2 is the containerd runtime io.containerd.drover.v2.
package main

import (
	"context"

	"drover.dev/drover/internal/layout"
	"drover.dev/drover/shim"
)

func main() {
	layout.PreferOwnCRIU()
	shim.Run(context.Background())
}
