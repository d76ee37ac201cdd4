package shim

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"strings"

	"github.com/containerd/containerd/api/types"
	"github.com/containerd/containerd/api/types/runc/options"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	"github.com/containerd/typeurl/v2"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/pelletier/go-toml/v2"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
)

// runcOptions gives the stock service its options. containerd decodes a
// runtime's options table only for the stock shim, and hands other shims the TOML.
//
// SystemdCgroup follows from the cgroup path that the kubelet chose, so one
// drop-in file suits nodes of either cgroup driver.
func runcOptions(given *anypb.Any, spec *specs.Spec, parked bool) (*anypb.Any, error) {
	decoded := &options.Options{}
	generic := &runtimeoptions.Options{}
	switch {
	case len(given.GetValue()) == 0:
	case typeurl.Is(given, generic):
		if err := typeurl.UnmarshalTo(given, generic); err != nil {
			return nil, err
		}
		if err := toml.NewDecoder(bytes.NewReader(generic.GetConfigBody())).Decode(decoded); err != nil {
			return nil, fmt.Errorf("read the runtime's options in containerd's configuration: %w", err)
		}
	default:
		return given, nil
	}
	if spec.Linux != nil && strings.Contains(spec.Linux.CgroupsPath, ".slice:") {
		decoded.SystemdCgroup = true
	}
	if parked && spec.Process != nil {
		// Unlike `runc create`, a restore leaves the streams to root, and no other
		// user could open /dev/stdout.
		decoded.IoUid = spec.Process.User.UID
	}
	return typeurl.MarshalAnyToProto(decoded)
}

// Info gives the stock shim its options too. It would fail on the TOML, and containerd would then take the runtime
// for one without recursive read-only mounts and user namespaces.
func (c cleaner) Info(ctx context.Context, stdin io.Reader) (*types.RuntimeInfo, error) {
	given := &anypb.Any{}
	encoded, err := io.ReadAll(stdin)
	if err == nil {
		err = proto.Unmarshal(encoded, given)
	}
	if err == nil {
		given, err = runcOptions(given, &specs.Spec{}, false)
	}
	if err == nil {
		encoded, err = proto.Marshal(given)
	}
	if err != nil {
		return nil, err
	}
	return c.Manager.Info(ctx, bytes.NewReader(encoded))
}
