package harness

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const FilerImage = "lab.local/filer:1"

var loadFiler = sync.OnceValue(func() error { return LoadProgram(context.Background(), FilerImage, "../guests/filer") })

// FilerPod returns a pod with a filer in each of the named containers, and two
// emptyDirs: /disk and /ram.
func (s *Space) FilerPod(name string, containers ...string) *corev1.Pod {
	require.NoError(s, loadFiler())
	pod := SubjectPod(name)
	pod.Spec.Containers = nil
	for i, container := range containers {
		pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{
			Name: container, Image: FilerImage, Args: []string{fmt.Sprint(SubjectPort + i)},
			Env: []corev1.EnvVar{{Name: "GODEBUG", Value: "multipathtcp=0"}}, // for the stock runtime
		})
	}
	Mount(pod, "disk", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
	Mount(pod, "ram", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{Medium: corev1.StorageMediumMemory}})
	return pod
}

// filer is one container of a pod that moves.
type filer struct {
	*Space
	pod   **corev1.Pod
	index int
}

// Filers waits until each container of the pod answers. They follow *pod as it changes.
func (s *Space) Filers(pod **corev1.Pod) (all []filer) {
	for i := range (*pod).Spec.Containers {
		s.Get(AddressOf(*pod, SubjectPort+i), "/cat?arg=/dev/null")
		all = append(all, filer{s, pod, i})
	}
	return all
}

func (f filer) Try(operation string, args ...string) (string, error) {
	return Request(f.Context(), http.MethodGet, AddressOf(*f.pod, SubjectPort+f.index), "/"+operation+"?"+url.Values{"arg": args}.Encode())
}

func (f filer) Do(operation string, args ...string) string {
	f.Helper()
	answer, err := f.Try(operation, args...)
	require.NoError(f, err, "%s %q", operation, args)
	return answer
}

// Each returns the answer for each of the paths.
func (f filer) Each(operation string, paths ...string) map[string]string {
	f.Helper()
	answers := map[string]string{}
	for _, path := range paths {
		answers[path] = f.Do(operation, path)
	}
	return answers
}

func (f filer) Sh(script string) string {
	f.Helper()
	return f.Shell(*f.pod, (*f.pod).Spec.Containers[f.index].Name, script)
}

func (f filer) Events() []string {
	f.Helper()
	return strings.FieldsFunc(f.Do("events"), func(r rune) bool { return r == '\n' })
}

// AssertTrees compares descriptions, and shows only the lines that differ.
func (f filer) AssertTrees(want map[string]string) {
	f.Helper()
	without := func(lines, others string) []string {
		return slices.DeleteFunc(strings.Split(lines, "\n"), func(line string) bool { return slices.Contains(strings.Split(others, "\n"), line) })
	}
	for root, before := range want {
		after := f.Do("describe", root)
		assert.Equal(f, without(before, after), without(after, before), root)
	}
}

// Publish sets the key "key" of the ConfigMap and the Secret called "settings".
func (s *Space) Publish(value string) {
	s.Helper()
	meta := metav1.ObjectMeta{Namespace: s.Namespace, Name: "settings"}
	config := &corev1.ConfigMap{ObjectMeta: meta, Data: map[string]string{"key": value}}
	secret := &corev1.Secret{ObjectMeta: meta, StringData: config.Data}
	if API.Update(s.Context(), config) != nil {
		s.Create(config)
		s.Create(secret)
	} else {
		require.NoError(s, API.Update(s.Context(), secret))
	}
}

// Update publishes a value, and waits until the kubelet has put it in the volumes
// and removed the old files. Any change to the pod makes it look at once.
func (f filer) Update(value string) {
	f.Helper()
	f.Publish(value)
	Eventually(f.T, func() error {
		f.Kubectl("annotate", "--overwrite", "pod", (*f.pod).Name, fmt.Sprint("nudge=", time.Now().UnixNano()))
		seen := strings.Fields(f.Sh("for v in /config /secret; do cat $v/..20*/key || :; echo; done"))
		return Expect(slices.Equal(seen, []string{value, value}), "the volumes have %q", seen)
	})
}
