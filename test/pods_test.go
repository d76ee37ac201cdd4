package test

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/test/subject/report"
)

const subjectPort = 8080

// subjectPod returns a pod on node1 and the Drover runtime that runs the subject.
func subjectPod(name string, args ...string) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"app": name}},
		Spec: corev1.PodSpec{
			NodeName:         node1.Name,
			RuntimeClassName: new(v1alpha1.RuntimeClass),
			Containers:       []corev1.Container{{Name: "main", Image: subjectImage, Args: args}},
		},
	}
}

// templateOf returns the pod as a template, for the scheduler to place.
func templateOf(pod *corev1.Pod) corev1.PodTemplateSpec {
	template := corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: pod.Labels, Annotations: pod.Annotations}, Spec: pod.Spec}
	template.Spec.NodeName = ""
	verifyMemory(&template.ObjectMeta)
	return template
}

// verifyMemory also covers the moves that a test does not make itself.
func verifyMemory(pod *metav1.ObjectMeta) {
	metav1.SetMetaDataAnnotation(pod, v1alpha1.AnnotationVerifyMemory, "true")
}

func deploymentOf(pod *corev1.Pod, replicas int32) *appsv1.Deployment {
	return &appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Name: pod.Name},
		Spec:       appsv1.DeploymentSpec{Replicas: &replicas, Selector: &metav1.LabelSelector{MatchLabels: pod.Labels}, Template: templateOf(pod)},
	}
}

func httpHit(name string) *corev1.HTTPGetAction {
	return &corev1.HTTPGetAction{Path: "/hit/" + name, Port: intstr.FromInt(subjectPort)}
}

func script(text string) *corev1.ExecAction {
	return &corev1.ExecAction{Command: []string{"sh", "-ec", text}}
}

// everySecond returns a probe that a single failure fails.
func everySecond(handler corev1.ProbeHandler) *corev1.Probe {
	return &corev1.Probe{ProbeHandler: handler, PeriodSeconds: 1, TimeoutSeconds: 10, FailureThreshold: 1}
}

// mount gives the pod a volume, at the path /NAME of all its containers.
func mount(pod *corev1.Pod, name string, source corev1.VolumeSource) {
	pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: name, VolumeSource: source})
	for _, containers := range [][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range containers {
			containers[i].VolumeMounts = append(containers[i].VolumeMounts, corev1.VolumeMount{Name: name, MountPath: "/" + name})
		}
	}
}

func ready(pod *corev1.Pod) bool {
	return pod.DeletionTimestamp == nil && slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}

func restarts(pod *corev1.Pod) (count int32) {
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		count += status.RestartCount
	}
	return count
}

// start creates a pod and waits until it is ready.
func (s *space) start(pod *corev1.Pod) *corev1.Pod {
	s.Helper()
	s.create(pod)
	return await(s, pod, "ready", ready)
}

// pod waits until the named pod is ready.
func (s *space) pod(name string) *corev1.Pod {
	s.Helper()
	return await(s, &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: s.namespace, Name: name}}, "ready", ready)
}

func (s *space) pods() []corev1.Pod {
	s.Helper()
	var pods corev1.PodList
	require.NoError(s, api.List(s.Context(), &pods, client.InNamespace(s.namespace)))
	return pods.Items
}

// awaitPods waits until the namespace has exactly that many pods, all ready.
func (s *space) awaitPods(count int) (pods []corev1.Pod) {
	s.Helper()
	eventually(s.T, func() error {
		pods = s.pods()
		return expect(len(pods) == count && !slices.ContainsFunc(pods, func(pod corev1.Pod) bool { return !ready(&pod) }),
			"there are %d pods, not %d ready ones", len(pods), count)
	})
	return pods
}

// awaitNoPods also works while the test cleans up.
func (s *space) awaitNoPods() {
	s.Helper()
	eventually(s.T, func() error {
		var pods corev1.PodList
		err := api.List(context.Background(), &pods, client.InNamespace(s.namespace))
		return errors.Join(err, expect(len(pods.Items) == 0, "%d pods are left", len(pods.Items)))
	})
}

// newConnections is a client on node3 that opens a connection for each request.
var newConnections = &http.Client{Timeout: 30 * time.Second, Transport: &http.Transport{
	DisableKeepAlives: true,
	DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
		return node3.DialContext(ctx, network, address)
	},
}}

func request(ctx context.Context, method, address, path string) (string, error) {
	return requestWith(ctx, newConnections, method, address, path)
}

func requestWith(ctx context.Context, client *http.Client, method, address, path string) (string, error) {
	req, err := http.NewRequestWithContext(ctx, method, "http://"+address+path, nil)
	if err != nil {
		return "", err
	}
	response, err := client.Do(req)
	if err != nil {
		return "", err
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s", response.Status, body)
	}
	return strings.TrimSpace(string(body)), err
}

func addressOf(pod *corev1.Pod, port int) string {
	return net.JoinHostPort(pod.Status.PodIP, fmt.Sprint(port))
}

// get waits until the subject at the address answers.
func (s *space) get(address, path string) (body string) {
	s.Helper()
	eventually(s.T, func() (err error) {
		body, err = request(s.Context(), http.MethodGet, address, path)
		return err
	})
	return body
}

// stateAt asks a subject for its state, and requires its memory to be sound.
func (s *space) stateAt(address string) (state report.State) {
	s.Helper()
	require.NoError(s, json.Unmarshal([]byte(s.get(address, "/state")), &state))
	require.Empty(s, state.Corrupt)
	return state
}

func (s *space) state(pod *corev1.Pod) report.State {
	s.Helper()
	return s.stateAt(addressOf(pod, subjectPort))
}

// requireSame requires the subject at the address to be the one that gave the
// earlier state, with all its threads at work.
func (s *space) requireSame(address string, before report.State) report.State {
	s.Helper()
	first := s.stateAt(address)
	require.Equal(s, before.Instance, first.Instance, "the program was restarted")
	assert.Equal(s, before.Hostname, first.Hostname)
	eventually(s.T, func() error {
		for thread, writes := range s.stateAt(address).Writes {
			if writes <= first.Writes[thread] || first.Writes[thread] < before.Writes[thread] {
				return fmt.Errorf("thread %d has made %d, %d and %d writes", thread, before.Writes[thread], first.Writes[thread], writes)
			}
		}
		return nil
	})
	return first
}

// expose returns the address of a Service for the pods with that app label, once it answers.
func (s *space) expose(app string) string {
	s.Helper()
	service := &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: app},
		Spec:       corev1.ServiceSpec{Selector: map[string]string{"app": app}, Ports: []corev1.ServicePort{{Port: subjectPort}}},
	}
	s.create(service)
	address := net.JoinHostPort(service.Spec.ClusterIP, fmt.Sprint(subjectPort))
	s.awaitListener(address)
	return address
}

func (s *space) awaitListener(address string) {
	s.Helper()
	eventually(s.T, func() error {
		ctx, cancel := context.WithTimeout(s.Context(), 2*pollInterval)
		defer cancel()
		conn, err := node3.DialContext(ctx, "tcp", address)
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

// keepAsking makes one request after another until stop is called, which returns
// the answers and the errors.
func (s *space) keepAsking(method, address, path string) (stop func() ([]string, []error)) {
	var answers []string
	var errs []error
	stopping, cancel := context.WithCancel(s.Context())
	var asking sync.WaitGroup
	asking.Go(func() {
		for tick := time.Tick(20 * time.Millisecond); stopping.Err() == nil; <-tick {
			if answer, err := request(s.Context(), method, address, path); err != nil {
				errs = append(errs, err)
			} else {
				answers = append(answers, answer)
			}
		}
	})
	return func() ([]string, []error) {
		cancel()
		asking.Wait()
		return answers, errs
	}
}

// dialSubject opens a connection that the subject has accepted.
func (s *space) dialSubject(pod *corev1.Pod) net.Conn {
	s.Helper()
	conn, err := node3.DialContext(s.Context(), "tcp", addressOf(pod, subjectPort))
	require.NoError(s, err)
	s.Cleanup(func() { _ = conn.Close() })
	s.askOver(conn)
	return conn
}

// askOver returns the instance of the subject at the other end.
func (s *space) askOver(conn net.Conn) string {
	s.Helper()
	require.NoError(s, conn.SetDeadline(time.Now().Add(patience)))
	_, err := io.WriteString(conn, "GET /hit/client HTTP/1.1\r\nHost: subject\r\n\r\n")
	require.NoError(s, err)
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	require.NoError(s, err)
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	require.NoError(s, err)
	return string(body)
}
