package shim

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/types"
	"github.com/containerd/containerd/api/types/runc/options"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	"github.com/containerd/containerd/api/types/task"
	"github.com/containerd/containerd/v2/core/events"
	"github.com/containerd/containerd/v2/pkg/shim"
	"github.com/containerd/typeurl/v2"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint/features"
	shimv1 "drover.dev/drover/proto/shim/v1"
	"drover.dev/drover/shim/fence"
)

// fakeStock records which containers really started.
type fakeStock struct {
	taskapi.TTRPCTaskService
	started []string
}

func (*fakeStock) Create(context.Context, *taskapi.CreateTaskRequest) (*taskapi.CreateTaskResponse, error) {
	return &taskapi.CreateTaskResponse{}, nil
}

func (f *fakeStock) Start(_ context.Context, r *taskapi.StartRequest) (*taskapi.StartResponse, error) {
	f.started = append(f.started, r.ID)
	return &taskapi.StartResponse{}, nil
}

type fixture struct {
	*tasks
	t           *testing.T
	stock       *fakeStock
	annotations map[string]string
}

func (*fixture) Publish(context.Context, string, events.Event) error { return nil }

// newFixture returns a pod that asks the agent if plan or planErr is set.
func newFixture(t *testing.T, plan *shimv1.PlanResponse, planErr error) *fixture {
	f := &fixture{t: t, stock: &fakeStock{}, annotations: map[string]string{annotationContainerType: "container", annotationPodUID: "uid"}}
	if plan != nil || planErr != nil {
		f.annotations[shimv1.AnnotationAwaitRestore] = "move"
	}
	f.tasks = &tasks{f.stock, newPod(t.Context(), f.stock, f, fence.Dir(t.TempDir()), func(context.Context, *shimv1.PlanRequest) (*shimv1.PlanResponse, error) {
		return plan, planErr
	})}
	return f
}

func (f *fixture) create(id, name string) error {
	f.annotations[annotationContainerName] = name
	config, err := json.Marshal(specs.Spec{Annotations: f.annotations})
	require.NoError(f.t, err)
	dir := f.t.TempDir()
	require.NoError(f.t, os.WriteFile(filepath.Join(dir, "config.json"), config, 0o600))
	_, err = f.Create(f.t.Context(), &taskapi.CreateTaskRequest{ID: id, Bundle: dir})
	return err
}

func (f *fixture) run(id, name string) error {
	if err := f.create(id, name); err != nil {
		return err
	}
	_, err := f.Start(f.t.Context(), &taskapi.StartRequest{ID: id})
	return err
}

func (f *fixture) status(id string) task.Status {
	state, err := f.State(f.t.Context(), &taskapi.StateRequest{ID: id})
	require.NoError(f.t, err)
	return state.Status
}

func TestAParkedPodNeverStartsCold(t *testing.T) {
	f := newFixture(t, &shimv1.PlanResponse{Plan: &shimv1.PlanResponse_Park{Park: &shimv1.Park{FinishedContainers: []string{"init"}}}}, nil)
	require.NoError(t, errors.Join(f.run("1", "init"), f.run("2", "main")))
	assert.Equal(t, []task.Status{task.Status_STOPPED, task.Status_RUNNING}, []task.Status{f.status("1"), f.status("2")})

	_, err := f.Kill(t.Context(), &taskapi.KillRequest{ID: "2", Signal: 15})
	require.NoError(t, err)
	exit, err := f.Wait(t.Context(), &taskapi.WaitRequest{ID: "2"})
	require.NoError(t, err)
	assert.EqualValues(t, 143, exit.ExitStatus)
	_, err = f.pod.Restore(t.Context(), &shimv1.RestoreRequest{ContainerIds: []string{"2"}})
	assert.ErrorContains(t, err, "no longer parked")

	delete(f.annotations, shimv1.AnnotationAwaitRestore)
	require.NoError(t, f.run("3", "main"))
	assert.Empty(t, f.stock.started)
}

func TestAContainerLostBeforeTheResumeIsReported(t *testing.T) {
	f := newFixture(t, &shimv1.PlanResponse{Plan: &shimv1.PlanResponse_Park{Park: &shimv1.Park{}}}, nil)
	require.NoError(t, f.run("1", "main"))
	_, err := f.pod.Resume(t.Context(), nil)
	require.NoError(t, err)
	assert.Equal(t, task.Status_STOPPED, f.status("1"))
	_, err = f.pod.AwaitLoaded(t.Context(), nil)
	assert.Equal(t, codes.DataLoss, status.Code(err))
}

func TestWithoutAKnownPlanNothingStarts(t *testing.T) {
	assert.ErrorContains(t, newFixture(t, nil, errors.New("down")).run("1", "main"), "waits for drover-agent")
	assert.ErrorContains(t, newFixture(t, &shimv1.PlanResponse{}, nil).run("1", "main"), "does not know")
}

func TestAFencedPodIsNotRestarted(t *testing.T) {
	f := newFixture(t, nil, nil)
	require.NoError(t, errors.Join(f.run("1", "main"), f.create("2", "late"), f.pod.fences.Set("uid")))
	_, err := f.Start(t.Context(), &taskapi.StartRequest{ID: "2"})
	assert.ErrorContains(t, err, "being migrated")
	assert.ErrorContains(t, f.run("3", "main"), "being migrated")

	require.NoError(t, errors.Join(f.pod.fences.Clear("uid"), f.run("4", "main")))
	assert.Equal(t, []string{"1", "4"}, f.stock.started)
}

func TestOnlyAContainersOwnCommandsAreAnswered(t *testing.T) {
	commands := []*shimv1.Command{{Container: "main", Args: []string{"check", "--port=$(PORT)"}}}
	assert.True(t, isCommand(commands, "main", []string{"check", "--port=80"}))
	assert.False(t, isCommand(commands, "other", []string{"check", "--port=80"}))
	assert.False(t, isCommand(commands, "main", []string{"check", "--repair"}))
	assert.False(t, isCommand(commands, "main", []string{"check"}))

	// A shell's own expansions are no wildcard for a user's script.
	commands = []*shimv1.Command{{Container: "main", Args: []string{"sh", "-c", "$(BIN)/ping $HOST"}}}
	assert.True(t, isCommand(commands, "main", []string{"sh", "-c", "/opt/ping $HOST"}))
	assert.False(t, isCommand(commands, "main", []string{"sh", "-c", "backup >/data/copy"}))
}

func TestRuntimeOptionsReachRunc(t *testing.T) {
	table, err := typeurl.MarshalAnyToProto(&runtimeoptions.Options{ConfigBody: []byte("BinaryName = '/opt/runc'\n")})
	require.NoError(t, err)
	for given, binary := range map[*anypb.Any]string{table: "/opt/runc", nil: ""} {
		for path, systemd := range map[string]bool{"/kubepods/pod1/a": false, "kubepods-pod1.slice:cri-containerd:a": true} {
			encoded, err := runcOptions(given, &specs.Spec{Linux: &specs.Linux{CgroupsPath: path}, Process: &specs.Process{User: specs.User{UID: 7}}}, true)
			require.NoError(t, err)
			var got options.Options
			require.NoError(t, typeurl.UnmarshalTo(encoded, &got))
			assert.EqualValues(t, 7, got.IoUid)
			assert.Equal(t, binary, got.BinaryName)
			assert.Equal(t, systemd, got.SystemdCgroup)
		}
	}
}

// optionsEcho reads its options as the stock shim does.
type optionsEcho struct{ shim.Manager }

func (optionsEcho) Info(_ context.Context, stdin io.Reader) (*types.RuntimeInfo, error) {
	given, err := shim.ReadRuntimeOptions[*options.Options](stdin)
	return &types.RuntimeInfo{Name: given.GetBinaryName()}, err
}

func TestARuntimeWithOptionsStillTellsItsFeatures(t *testing.T) {
	table, err := typeurl.MarshalAnyToProto(&runtimeoptions.Options{ConfigBody: []byte("BinaryName = '/opt/runc'\n")})
	require.NoError(t, err)
	for given, binary := range map[*anypb.Any]string{table: "/opt/runc", nil: ""} {
		encoded, err := proto.Marshal(given)
		require.NoError(t, err)
		info, err := cleaner{optionsEcho{}}.Info(t.Context(), bytes.NewReader(encoded))
		require.NoError(t, err)
		assert.Equal(t, binary, info.GetName())
	}
}

func TestTheShimLinksNoKubernetesPackage(t *testing.T) {
	packages, err := exec.CommandContext(t.Context(), "go", "list", "-deps", "../cmd/containerd-shim-drover-v2").Output()
	require.NoError(t, err)
	assert.NotContains(t, string(packages), "k8s.io")
	assert.Equal(t, v1alpha1.AnnotationAwaitRestore, shimv1.AnnotationAwaitRestore)
	assert.Equal(t, v1alpha1.AnnotationEnable, features.Annotation)
	assert.Equal(t, v1alpha1.AnnotationHandoff, shimv1.AnnotationHandoff)
}
