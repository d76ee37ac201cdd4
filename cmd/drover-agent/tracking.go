package main

import (
	"fmt"
	"slices"

	"drover.dev/drover/checkpoint/memory"
)

// trackingFlag accepts the ways of tracking that this kernel offers.
type trackingFlag memory.Tracking

func (f *trackingFlag) Set(text string) error {
	if offered := memory.Trackings(); text != "" && !slices.Contains(offered, memory.Tracking(text)) {
		return fmt.Errorf("this kernel offers only %q", offered)
	}
	*f = trackingFlag(text)
	return nil
}

func (f *trackingFlag) String() string { return string(*f) }

func (*trackingFlag) Type() string { return "way" }
