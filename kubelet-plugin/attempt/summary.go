package attempt

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"time"

	"drover.dev/drover/checkpoint/state"
	agentv1 "drover.dev/drover/proto/agent/v1"
)

const (
	summaryVersion  = 1
	maxSummaryBytes = 256 << 20
)

// Summary has what a source would tell a target in calls.
type Summary struct {
	Version int `json:"version"`
	// Images holds the image ID of each container.
	Images         map[string]string `json:"images"`
	BoundAddresses []string          `json:"boundAddresses"`
	WornAddresses  []string          `json:"wornAddresses,omitempty"`
	NetworkSetup   []byte            `json:"networkSetup"`
	Connections    Connections       `json:"connections"`
	// HookMounts and SELinuxLabels are as in the source's report.
	HookMounts    map[string]string `json:"hookMounts,omitempty"`
	SELinuxLabels bool              `json:"seLinuxLabels,omitempty"`
	// FrozenAt is by the source's clock.
	FrozenAt time.Time `json:"frozenAt"`
}

// Connections are a frozen pod's.
type Connections struct {
	// Offer is the last OfferRequest.
	Offer []byte `json:"offer"`
	// Unaccepted is a Plan whose flows no process held.
	Unaccepted []byte `json:"unaccepted,omitempty"`
}

// Introduction is what the source would have begun with.
func (s Summary) Introduction() *agentv1.BeginRequest {
	return &agentv1.BeginRequest{BoundAddresses: s.BoundAddresses, WornAddresses: s.WornAddresses, NetworkSetup: s.NetworkSetup}
}

// Send completes a checkpoint.
func (s Summary) Send(ctx context.Context, sink state.Sink) error {
	s.Version = summaryVersion
	return sink(ctx, state.Summary(), func(w io.Writer) error { return json.NewEncoder(w).Encode(s) })
}

// ReadSummary reads what Send has sent.
func ReadSummary(part io.Reader) (s Summary, err error) {
	if err := json.NewDecoder(io.LimitReader(part, maxSummaryBytes)).Decode(&s); err != nil {
		return s, fmt.Errorf("read the stored checkpoint's summary, of at most %d bytes: %w", maxSummaryBytes, err)
	}
	if s.Version != summaryVersion {
		return s, fmt.Errorf("the stored checkpoint's summary has version %d, and this release reads only %d", s.Version, summaryVersion)
	}
	return s, nil
}
